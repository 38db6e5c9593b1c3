"""An attachment that runs one setting at a time, and audits its estimates of attention mass."""

from dataclasses import dataclass
from typing import Any

import torch

from winnow.cache import Cache
from winnow.results import Result
from winnow.selection import DENSE, Selection
from winnow.sequence import Sequence
from winnow.transformers import Attachment

SELECTORS = ("sketch", "mean", "min_max", "recent")
METHODS = ("sample", "blocks")


@dataclass(frozen=True)
class Setting:
    """A way to choose keys: "dense", or one of SELECTORS with a budget. Only "sketch" samples."""

    selector: str
    budget: int | None = None
    mass: float | None = None
    fp8: bool = False
    method: str = "blocks"

    @property
    def representation(self) -> str:
        return self.selector if self.selector in ("mean", "min_max") else "sketch"


class Probe(Attachment):
    """Call `start` before each run.

    Attributes:
        masses: For each audited step, [2, tokens * q_heads]: the estimated shares and the true.
    """

    def start(self, setting: Setting, *, audited: bool) -> None:
        self._setting = setting
        self._audited = audited and setting.selector == "sketch"
        sparse = Selection(budget=setting.budget, mass=setting.mass, method=setting.method)
        self.selection = {"dense": DENSE, "recent": None}.get(setting.selector, sparse)
        self.bytes_read = self.dense_bytes = 0
        self.masses: list[torch.Tensor] = []

    def step(
        self, cache: Cache, sequences: list[Sequence], layer: int, *qkv: Any, **options: Any
    ) -> Result:
        if self._setting.selector == "recent":
            items = zip(sequences, options["lengths"], strict=True)
            positions = torch.cat([one.length(layer) + torch.arange(n) for one, n in items])
            options["blocks"] = _sinks_and_recent(cache, positions, self._setting.budget or 0)
        result = super().step(cache, sequences, layer, *qkv, return_mass=self._audited, **options)
        if result.mass is not None:
            dense = cache.attend(sequences, layer, qkv[0], selection=DENSE, **options)
            kept = (result.lse - dense.lse).exp()
            if self._setting.method == "sample":  # Then lse stands for what was skipped too.
                kept *= result.mass
            self.masses.append(torch.stack([result.mass, kept]).flatten(1).cpu())
        return result


def _sinks_and_recent(cache: Cache, positions: torch.Tensor, budget: int) -> torch.Tensor:
    """The first block, and the rest of the budget in the latest ones."""
    size, window = cache.spec.block_size, cache.spec.window
    recent = positions[:, None] // size - torch.arange(budget // size - 1)
    blocks = torch.nn.functional.pad(recent.masked_fill(recent <= 0, -1), (0, 1))
    if window:
        blocks[(blocks + 1) * size <= positions[:, None] + 1 - window] = -1
    return blocks[:, None].expand(-1, cache.spec.kv_heads, -1)
