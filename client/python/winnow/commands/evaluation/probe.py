"""An attachment that runs one setting at a time, and audits its estimates of attention mass."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from winnow.client import Client
from winnow.drafting import Pace
from winnow.selection import DENSE, Prefill, Selection
from winnow.transformers import Attachment
from winnow.transformers.interfaces import CACHE_ARGUMENT
from winnow.transformers.layout import KeysAndValues
from winnow.transformers.prompt import attend_where
from winnow.transformers.server_store import ServerBatch
from winnow.transformers.store import Batch

_BLOCK = 16
# For a whole prompt in float32 on a GPU, stock attention would keep every logit in memory.
_PROMPT_CHUNK = 4096
SELECTORS = ("sketch", "mean", "min_max", "recent")
METHODS = ("sample", "blocks")


@dataclass(frozen=True)
class Setting:
    """A way to choose keys: "dense", or one of SELECTORS with a budget. Only "sketch" samples.

    Or "prefill", which reads the prompt sparsely with this mass, and is dense after it.
    """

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
            Only a server reports its estimates.
    """

    def start(self, setting: Setting, *, audited: bool) -> None:
        self._setting = setting
        self._audited = audited and setting.selector == "sketch"
        sparse = Selection(budget=setting.budget, mass=setting.mass, method=setting.method)
        self.selection = DENSE if setting.selector in ("dense", "recent", "prefill") else sparse
        self.bytes_read = self.dense_bytes = 0
        self.masses: list[Tensor] = []

    def step(
        self, batch: Batch, layer: int, q: Tensor, new: KeysAndValues | None, **logits: Any
    ) -> Tensor:
        if self._setting.selector == "recent":
            return _attend_to_recent(batch, layer, q, new, self._setting.budget or 0, **logits)
        if not (self._audited and isinstance(batch, ServerBatch)):
            return super().step(batch, layer, q, new, **logits)

        result: Any = batch.call(layer, q, new, return_mass=True, **logits)
        dense = batch.store.cache.attend(
            batch.sequences, layer, q, lengths=batch.counts, selection=DENSE, **logits
        )
        kept = (result.lse - dense.lse.cpu()).exp()
        if self._setting.method == "sample":  # Then lse stands for what was skipped too.
            kept *= result.mass
        self.masses.append(torch.stack([result.mass, kept]).flatten(1))
        output: Tensor = result.output
        return output.to(q.device)

    def _pace(self) -> Pace:
        return _FullPace(self._model, [], None)


class _FullPace(Pace):
    """Drafts whether that pays or not, since it is their acceptance that is measured."""

    def begin_round(self, most: int, rows: int, length: int) -> int:
        return max(0, most)


class Bench:
    """Runs a model under each of some settings, on prompts that it reads only once."""

    def __init__(self, model: Any, client: Client | None, settings: list[Setting]) -> None:
        self._model, self._client = model, client
        self._by_cache: dict[tuple[str, bool], list[Setting]] = {}
        for setting in settings:
            self._by_cache.setdefault((setting.representation, setting.fp8), []).append(setting)
        self._scales: dict[tuple[str, bool], Any] = {}

    def each_setting(self, prompt: Tensor) -> Iterator[tuple[Setting, Probe, DynamicCache]]:
        """With the model attached to the probe, and the prompt in a cache that is to be forked."""
        model, stock = self._model, DynamicCache(config=self._model.config)
        for chunk in prompt.split(_PROMPT_CHUNK):
            model(chunk[None].to(model.device), logits_to_keep=1, **{CACHE_ARGUMENT: stock})
        for key, settings in self._by_cache.items():
            options: dict[str, Any] = dict(zip(("representation", "fp8"), key, strict=True))
            with Probe(
                model, self._client, channel_scales=self._scales.get(key), **options
            ) as probe:
                probe.adopt(stored := copy.copy(stock))
                self._scales[key] = probe.channel_scales
                for setting in settings:
                    sparse = setting.selector == "prefill"
                    yield (
                        setting,
                        probe,
                        self._prefilled(probe, prompt, setting) if sparse else stored,
                    )

    def _prefilled(self, probe: Probe, prompt: Tensor, setting: Setting) -> DynamicCache:
        model, cache = self._model, DynamicCache(config=self._model.config)
        probe.prefill = Prefill(setting.mass or 0)
        model(prompt[None].to(model.device), logits_to_keep=1, **{CACHE_ARGUMENT: cache})
        probe.prefill = None
        return cache


def _attend_to_recent(
    batch: Batch, layer: int, q: Tensor, new: KeysAndValues | None, budget: int, **logits: Any
) -> Tensor:
    """The baseline that needs no selection: the first block, and the rest in the latest ones.

    Its bytes are counted in tokens, since only their share of the dense ones is reported.
    """
    if new:
        batch.append(layer, *new)
    kind, outputs = batch.store.kind, []
    rows = zip(batch.sequences, batch.starts, q.split(batch.counts), strict=True)
    for sequence, start, queries in rows:
        positions = range(start, start + len(queries))
        asking = torch.tensor(positions)[:, None]
        firsts = torch.tensor([kind.reach.first_seen(at) for at in positions])[:, None]
        latest = (asking // _BLOCK - (budget // _BLOCK - 2)).clamp(min=0) * _BLOCK
        recent = range(max(int(firsts[0]), int(latest[0])), positions.stop)
        spans = [
            span for span in (range(int(firsts[0]), min(_BLOCK, recent.start)), recent) if span
        ]
        keys, values = zip(
            *(batch.store.read(sequence, layer, s.start, s.stop) for s in spans), strict=True
        )
        k = torch.cat(keys)
        v = k[..., : kind.value_dim] if kind.value_in_key else torch.cat(values)
        held = torch.tensor([at for span in spans for at in span])
        visible = (firsts <= held) & (held <= asking) & ((held < _BLOCK) | (held >= latest))
        outputs.append(attend_where(queries, *(x.to(q.device) for x in (k, v, visible)), **logits))
        batch.bytes_read += int(visible.sum())
        batch.dense_bytes += int((asking + 1 - firsts).sum())
    return torch.cat(outputs)
