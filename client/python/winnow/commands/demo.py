"""`winnow demo`"""

from typing import Annotated

import typer

from winnow.commands import needles
from winnow.commands.shared import LEAST_BUDGET, MODEL_HELP, Server, Text, connected, read_text
from winnow.errors import InvalidArgumentError


def demo(
    model: Annotated[str | None, typer.Option(help=MODEL_HELP)] = None,
    text: Text = None,
    question: Annotated[str | None, typer.Option(help="What to ask about the text.")] = None,
    tokens: Annotated[
        int, typer.Option(min=1024, help="The length of the context. With a model, its limit.")
    ] = 131072,
    budget: Annotated[
        int, typer.Option(min=LEAST_BUDGET, help="The tokens that a sparse query reads.")
    ] = 2048,
    server: Server = None,
) -> None:
    """Compare dense with sparse attention: on planted needles, or as a model answers a question."""
    if model is not None:
        from winnow.commands.answer import answer

        usual = "What is this text about?" if text else 'What does the "assert" statement do?'
        answer(model, read_text(text), question or usual, tokens, budget, server)
    elif text is not None or question is not None:
        raise InvalidArgumentError("--text and --question need a --model")
    else:
        with connected(server, tokens * needles.BYTES_PER_TOKEN + 2**25) as client:
            needles.find_needles(client, tokens, budget)
