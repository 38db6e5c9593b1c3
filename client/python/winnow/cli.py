"""The `winnow` command."""

import sys

import typer

from winnow.commands.capture import capture
from winnow.commands.demo import demo
from winnow.errors import WinnowError


def main() -> None:
    app = typer.Typer(
        help="Tools for Winnow, a server for sparse retrieval attention.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    for command in (demo, capture):
        app.command()(command)
    try:
        app()
    except (WinnowError, OSError) as error:
        sys.exit(f"winnow: {error}")


if __name__ == "__main__":
    main()
