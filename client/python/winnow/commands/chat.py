"""`winnow chat`"""

from typing import Annotated

import typer

from winnow.commands.shared import LEAST_BUDGET, MODEL_HELP, Server, Text, read_text
from winnow.selection import Selection


def chat(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    text: Text = None,
    budget: Annotated[
        int, typer.Option(min=LEAST_BUDGET, help="The tokens that a generated token reads.")
    ] = 2048,
    tokens: Annotated[
        int, typer.Option(min=1024, help="The most tokens in the text and all turns together.")
    ] = 131072,
    answer_tokens: Annotated[int, typer.Option(min=1, help="The most in one answer.")] = 256,
    server: Server = None,
) -> None:
    """Ask a model about a long text, turn by turn. It reads the text once. Ctrl-D ends the chat."""
    from winnow.commands.conversation import converse

    converse(model, read_text(text), Selection(budget=budget), tokens, answer_tokens, server)
