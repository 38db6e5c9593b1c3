"""What several commands need."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import typer
from tqdm import tqdm

import winnow

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEAST_BUDGET = 111  # That the default selection allows.
MODEL_HELP = "A name on the Hugging Face Hub, or a folder."

Model = Annotated[str, typer.Option(help=MODEL_HELP)]
Server = Annotated[str | None, typer.Option(help="The address of a running server to use.")]
Text = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, help="A UTF-8 file. The default is Python's manual."),
]


@contextlib.contextmanager
def connected(address: str | None, memory_bytes: int) -> Iterator[winnow.Client]:
    """A client of the server at `address`, or of a new one with this much memory."""
    with contextlib.ExitStack() as stack:
        if address is None:
            address = stack.enter_context(winnow.LocalServer(memory=memory_bytes)).address
        yield stack.enter_context(winnow.connect(address))


def connected_if_given(
    address: str | None,
) -> contextlib.AbstractContextManager[winnow.Client | None]:
    return contextlib.nullcontext() if address is None else winnow.connect(address)


def read_text(path: Path | None, most_characters: int = 2**28) -> str:
    """A user's file, or the language reference that comes with Python."""
    if path is None:
        return "\n".join(topics.values())
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(most_characters + 1)
    except UnicodeDecodeError as error:
        raise winnow.InvalidArgumentError(f"{path} must be UTF-8: {error}") from None
    if len(text) > most_characters:
        raise winnow.InvalidArgumentError(
            f"{path} must have at most {most_characters} characters, and has more"
        )
    return text


def describe_saving(read_bytes: int, dense_bytes: int) -> str:
    """Such as "41.2GB (94%)"."""
    saved = dense_bytes - read_bytes
    return f"{tqdm.format_sizeof(saved, 'B')} ({saved / max(dense_bytes, 1):.0%})"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Markdown, with the first row as the header and the numbers aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

    def line(row: Sequence[str]) -> str:
        cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        return f"| {' | '.join(cells)} |"

    return "\n".join(map(line, [rows[0], rule, *rows[1:]]))
