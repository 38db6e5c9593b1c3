"""The `winnow` command."""

import importlib.metadata
import os
import sys
from typing import Annotated

import typer

from winnow.commands.admin import drain, evict, sequences, status
from winnow.commands.capture import capture
from winnow.commands.chat import chat
from winnow.commands.demo import demo
from winnow.commands.evaluate import evaluate
from winnow.errors import WinnowError
from winnow.local import server_program


def serve(context: typer.Context) -> None:
    """Run a server. It takes winnow-server's flags, which `winnow serve --help` lists."""
    program = server_program()
    os.execv(program, [program, *context.args])


def _print_version(wanted: bool) -> None:
    if wanted:
        print("winnow", importlib.metadata.version("winnow-attention"))
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Sparse attention for long contexts: try it on a model, or run and watch a server."""


def main() -> None:
    app = typer.Typer(
        callback=_options,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    for command in (demo, chat, evaluate, capture, status, sequences, evict, drain):
        app.command()(command)
    passed_on = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(context_settings=passed_on, add_help_option=False)(serve)
    try:
        app()
    except (WinnowError, OSError) as error:
        sys.exit(f"winnow: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"winnow: {error}. Running a model needs winnow-attention[models]")


if __name__ == "__main__":
    main()
