"""A workload in the library's pages."""

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

import winnow
from winnow import paged
from workload import Heads, Workload

PAGE = 64
_TOKENS_PER_APPEND = 2**17


def ints(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def shuffled_table(capacities: list[int], page: int = PAGE) -> Tensor:
    """A row of pages for each sequence, in random order."""
    counts = [math.ceil(tokens / page) for tokens in capacities]
    rows = torch.randperm(sum(counts), dtype=torch.int32, device="cuda").split(counts)
    return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)


def allocate(table: Tensor, heads: Heads, **spec: Any) -> paged.Pages:
    shape: dict[str, Any] = {
        "kv_heads": heads.kv,
        "head_dim": heads.dim,
        "value_dim": heads.value_dim,
    }
    return paged.allocate(
        int(table.max()) + 1,
        device="cuda",
        channel_scales=None,
        value_in_key=heads.latent,
        **shape,
        **spec,
    )


class Layers:
    """A workload's sequences, in shuffled pages, once for each of its layers."""

    def __init__(self, work: Workload, **spec: Any) -> None:
        torch.cuda.empty_cache()
        self.work = work
        self.table = shuffled_table([len(k) for k in work.k], max(PAGE, spec.get("block_size", 0)))
        self.pages = [allocate(self.table, work.heads, **spec) for _ in range(work.layers)]
        for layer, (i, k) in itertools.product(range(work.layers), enumerate(work.k)):
            for begin in range(0, len(k), _TOKENS_PER_APPEND):
                self.appender(layer, i, slice(begin, min(begin + _TOKENS_PER_APPEND, len(k))))()

    def appender(self, layer: int, i: int, tokens: slice) -> functools.partial[None]:
        """The call that stores these tokens of one sequence."""
        k, v = self.work.k[i][tokens], self.work.v[i][tokens]
        batch = self.table[i : i + 1], ints([tokens.stop]), ints([0, len(k)])
        plan = paged.plan(self.pages[0], *batch, q_heads=self.work.heads.q)
        value = None if self.work.heads.latent else v
        return functools.partial(paged.append, plan, self.pages[layer], k, value)

    def plan(
        self,
        ends: list[int],
        tokens: int,
        selection: winnow.Selection,
        out: paged.Plan | None = None,
    ) -> paged.Plan:
        """For the last `tokens` tokens before each sequence's end."""
        return paged.plan(
            self.pages[0],
            self.table,
            ints(ends),
            ints([i * tokens for i in range(len(ends) + 1)]),
            q_heads=self.work.heads.q,
            selection=selection,
            max_query_tokens=tokens,
            out=out,
        )
