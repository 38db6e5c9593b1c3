"""The `winnow` command."""

import sys

import typer

from winnow.commands.admin import drain, evict, sequences, status
from winnow.commands.capture import capture
from winnow.commands.demo import demo
from winnow.commands.evaluate import evaluate
from winnow.errors import WinnowError


def main() -> None:
    app = typer.Typer(
        help="Tools for Winnow, a server for sparse retrieval attention.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    for command in (status, sequences, evict, drain, demo, evaluate, capture):
        app.command()(command)
    try:
        app()
    except (WinnowError, OSError) as error:
        sys.exit(f"winnow: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"winnow: {error}. Running a model needs winnow-attention[models]")


if __name__ == "__main__":
    main()
