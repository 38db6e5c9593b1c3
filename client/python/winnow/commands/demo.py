"""`winnow demo`"""

from typing import Annotated

import typer

from winnow.commands import needles
from winnow.commands.shared import Server, connected


def demo(
    tokens: Annotated[int, typer.Option(min=1024, help="The length of the context.")] = 131072,
    budget: Annotated[int, typer.Option(help="The tokens that a sparse query reads.")] = 2048,
    server: Server = None,
) -> None:
    """Compare dense with sparse attention on a long context with planted needles."""
    with connected(server, tokens * needles.BYTES_PER_TOKEN + 2**25) as client:
        needles.find_needles(client, tokens, budget)
