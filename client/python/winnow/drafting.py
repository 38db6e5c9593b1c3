"""How many tokens verified decoding drafts in a round. docs/verified.md has the reasoning."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from winnow import paged
from winnow.selection import Selection

# What each further token adds to the cost of the exact pass, as a share of a dense step.
_VERIFYING_COST = 0.02
# On a CPU attention is bound by arithmetic, so it also adds this share of a dense step's attention.
_CPU_VERIFYING_COST = 0.25
# Before any evidence, drafts are taken to have been accepted and rejected this often.
_PRIOR_ACCEPTED, _PRIOR_REJECTED = 3.8, 0.2
# Evidence fades by this much in each round, so that drafting that has stopped is tried again.
_MEMORY = 0.99


class CachedLayer(NamedTuple):
    """All but the window are `paged.allocate`'s."""

    window: int | None
    kv_heads: int
    head_dim: int
    value_dim: int
    value_in_key: bool
    dtype: torch.dtype
    fp8: bool


class Pace:
    """It goes by bytes and not by a clock, so every rank and every run decides alike."""

    def __init__(
        self, model: torch.nn.Module, layers: Iterable[CachedLayer], selection: Selection | None
    ) -> None:
        self._weight_bytes = sum(weight.nbytes for weight in model.parameters())
        self._extra_attention = _CPU_VERIFYING_COST if next(model.parameters()).is_cpu else 0
        self._plans = [(_plan(layer, selection), n) for layer, n in Counter(layers).items()]
        self._accepted = self._rejected = 0.0

    def record(self, accepted: int, rejected: int) -> None:
        """Of a round's drafts, only the first that is wrong counts as rejected."""
        self._accepted += accepted
        self._rejected += rejected

    def begin_round(self, most: int, rows: int, length: int) -> int:
        """The number of drafts, up to `most`, that gives the most tokens for the bytes read."""
        self._accepted *= _MEMORY
        self._rejected *= _MEMORY
        accepted = self._accepted + _PRIOR_ACCEPTED
        chance = accepted / (accepted + self._rejected + _PRIOR_REJECTED)
        cost = self._draft_cost(rows, length)

        def speed(drafts: int) -> float:
            return sum(chance**nth for nth in range(drafts + 1)) / (1 + drafts * cost)

        return max(range(max(0, most) + 1), key=speed)

    def _draft_cost(self, rows: int, length: int) -> float:
        """With that of verifying it, as a share of a dense step."""
        draft = dense = float(self._weight_bytes)
        for plan, layers in self._plans:
            bytes_read, dense_bytes, *_ = plan._native().traffic_at(length)
            draft += rows * layers * (bytes_read + self._extra_attention * dense_bytes)
            dense += rows * layers * dense_bytes
        return draft / dense + _VERIFYING_COST


def _plan(layer: CachedLayer, selection: Selection | None) -> paged.Plan:
    """It has no work, and only tells what a step would read."""
    shape: dict[str, Any] = layer._asdict()
    window = shape.pop("window")
    pages = paged.allocate(1, channel_scales=None, device="cpu", **shape)
    padding: Any = [[0]], [0], [0, 0]
    return paged.plan(pages, *padding, q_heads=layer.kv_heads, window=window, selection=selection)
