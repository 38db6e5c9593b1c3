"""Times one layer's step on the CPU, against dense attention there."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import typer
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import winnow
from winnow import paged
from winnow.commands.shared import table

Q_HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 64
ROUNDS = 31


def main(context: int = 131_072) -> None:
    """Milliseconds in bfloat16 from a cold cache: the median of rounds in which each has a turn."""
    k, v = torch.randn(2, context, KV_HEADS, DIM, dtype=torch.bfloat16)
    count = -(-context // PAGE)
    pages = paged.allocate(count, kv_heads=KV_HEADS, head_dim=DIM, channel_scales=None)
    sequence = pages, torch.randperm(count)[None], torch.tensor([context])
    paged.append(paged.plan(*sequence, torch.tensor([0, context]), q_heads=Q_HEADS), pages, k, v)
    keys, values = (x.transpose(0, 1)[None].contiguous() for x in (k, v))

    def stepper(selection: winnow.Selection) -> Callable[[Tensor], Tensor]:
        plan = paged.plan(*sequence, torch.tensor([0, 1]), q_heads=Q_HEADS, selection=selection)
        return partial(paged.step, plan, pages, k=k[-1:], v=v[-1:])

    cases = {
        "PyTorch": lambda q: scaled_dot_product_attention(
            q.view(1, KV_HEADS, -1, DIM), keys, values
        ),
        "Winnow, dense": stepper(winnow.DENSE),
        "Winnow, blocks": stepper(winnow.Selection(method="blocks")),
        "Winnow": stepper(winnow.Selection()),
    }
    other_memory = torch.ones(2**27)

    def milliseconds(attend: Callable[[Tensor], Tensor]) -> float:
        q = torch.randn(1, Q_HEADS, DIM, dtype=torch.bfloat16)
        other_memory.sum()
        start = time.perf_counter()
        attend(q)
        return 1e3 * (time.perf_counter() - start)

    rounds = [list(map(milliseconds, cases.values())) for _ in range(ROUNDS)]
    times = list(map(statistics.median, zip(*rounds, strict=True)))
    cells = [*(f"{one:.1f}" for one in times), f"{min(times[:2]) / times[-1]:.1f}×"]
    print(table([[*cases, "speed-up"], cells]))


if __name__ == "__main__":
    typer.run(main)
