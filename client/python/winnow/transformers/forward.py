"""One call of a model: sends each token's attention where it belongs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from winnow import _kernels
from winnow.selection import DENSE, Prefill, Selection
from winnow.transformers.history import History
from winnow.transformers.interfaces import Attention, ModelCall
from winnow.transformers.latent import Expansion
from winnow.transformers.layout import KeysAndValues, Kind, Layer, Reach, unsupported
from winnow.transformers.prompt import attend_to_prompt
from winnow.transformers.shelf import Filling
from winnow.transformers.store import Batch


class _Tokens:
    """Some of a call's tokens, where bool [rows, columns] says.

    Attributes:
        starts: Each row's position before them, and `counts` how many it has.
        batches: Theirs, in each store.
    """

    def __init__(self, where: Tensor, starts: list[int]) -> None:
        self.starts, self.counts = starts, where.sum(1).tolist()
        self.any, self.all = any(self.counts), sum(self.counts) == where.numel()
        self.index = () if self.all or not self.any else where.nonzero(as_tuple=True)
        self.batches: dict[Kind, Batch] = {}

    def of(self, x: Tensor) -> Tensor:
        """From [rows, columns, ...] to [tokens, ...]."""
        return x.flatten(0, 1) if self.all else x[self.index]


class Forward(ModelCall):
    """A call that adds the columns `real` to its history.

    The first `prompt_columns` are a prompt's. `step` is `Batch.attend`, or what stands for it, for
    the others.
    """

    def __init__(
        self,
        history: History,
        real: Tensor,
        prompt_columns: int,
        selection: Selection | None,
        prefill: Prefill | None,
        step: Callable[..., Tensor],
    ) -> None:
        self.history, self._real, self._selection, self._step = history, real, selection, step
        self._prefill = prefill
        history.begin(len(real))
        prompt = real & (torch.arange(real.shape[1], device="cpu") < prompt_columns)
        lengths = torch.tensor(history.lengths, device="cpu")
        started = lengths[:, None] > 0
        self._first_prompts = _Tokens(prompt & ~started, history.lengths)
        self._later_prompts = _Tokens(prompt & started, history.lengths)
        self._generated = _Tokens(real & ~prompt, (lengths + prompt.sum(1)).tolist())
        self._fillings: dict[Kind, Filling | None] = {}
        self._layers = iter(history.layout.layers)
        self._cached: dict[int, tuple[Tensor, Tensor] | None] = {}

    def note_cached(self, source: int, keys: Tensor, values: Tensor) -> None:
        self._cached[source] = keys, values

    def columns_in(self, source: int) -> int:
        """What a stock cache's layer would have by now."""
        return self.history.columns + (self._real.shape[1] if source in self._cached else 0)

    def attend(self, asked: Attention) -> Tensor:
        layer = next(self._layers, None)
        cached = layer and self._cached.get(layer.source)
        if (
            layer is None
            or layer.borrows == (cached is not None)
            or layer.kind.reach not in asked.reaches
        ):
            raise unsupported(f"{type(asked.module).__name__}, which attends otherwise than before")
        if asked.q.shape[:2] != self._real.shape:
            raise unsupported("a model that adds tokens of its own")
        self._cached[layer.source] = None  # A long prompt's would fill the memory.
        new = (
            layer.from_cache(*cached) if cached and layer.kind.value_in_key else (asked.k, asked.v)
        )

        outputs = []
        if (tokens := self._first_prompts).any:
            long = max(tokens.counts) > _kernels.EXACT_PROMPT_TOKENS
            if self._prefill and long and layer.kind.reach == Reach():
                outputs.append((tokens, self._attend_to_stored(tokens, layer, asked, new)))
            else:
                outputs.append((tokens, self._attend_to_first_prompts(layer, asked, new)))
        if (tokens := self._later_prompts).any:
            outputs.append((tokens, self._attend_to_stored(tokens, layer, asked, new)))
        if (tokens := self._generated).any:
            outputs.append((tokens, self._attend_to_stored(tokens, layer, asked, new)))

        shape, dtype = (*asked.q.shape[:3], asked.v.shape[3]), asked.v.dtype
        if outputs and outputs[0][0].all:
            return outputs[0][1].reshape(shape).to(dtype)
        whole = asked.v.new_zeros(shape)
        for tokens, output in outputs:
            whole[tokens.index] = output.to(dtype)
        return whole

    def commit(self) -> tuple[int, int]:
        """Returns what the generated tokens have read, and what dense attention would have."""
        if (skipped := next(self._layers, None)) is not None:
            raise unsupported(f"a call that leaves out layer {skipped.source}")
        self.history.commit(self._real)
        batches = self._generated.batches.values()
        return sum(int(one.bytes_read) for one in batches), sum(one.dense_bytes for one in batches)

    def _attend_to_first_prompts(
        self, layer: Layer, asked: Attention, new: KeysAndValues
    ) -> Tensor:
        tokens, kind = self._first_prompts, layer.kind

        def rows(x: Tensor) -> tuple[Tensor, ...]:
            return torch.split(tokens.of(x), tokens.counts)

        if kind not in self._fillings:
            self._fillings[kind] = self.history.shelves[kind].fill(tokens.counts, tokens.counts)
        if layer.appends and (filling := self._fillings[kind]):
            values = [None] * len(tokens.counts) if new[1] is None else rows(new[1])
            filling.append(layer.number, list(zip(rows(new[0]), values, strict=True)))
        each = zip(*(rows(x.to(kind.dtype)) for x in (asked.q, asked.k, asked.v)), strict=True)
        return torch.cat(
            [attend_to_prompt(q, k, v, kind.reach, **asked.logits) for q, k, v in each if len(q)]
        )

    def _attend_to_stored(
        self, tokens: _Tokens, layer: Layer, asked: Attention, new: KeysAndValues
    ) -> Tensor:
        kind, generated = layer.kind, tokens is self._generated
        if (batch := tokens.batches.get(kind)) is None:
            selection = self._selection if generated else self._prefill or DENSE
            batch = self.history.shelves[kind].batch(tokens.starts, tokens.counts, selection)
            tokens.batches[kind] = batch

        q, (k, v) = tokens.of(asked.q), new
        expansion = None
        if kind.value_in_key:
            expansion = Expansion(
                asked.module, q.shape[1], asked.v.shape[3], k[..., : layer.value_dim]
            )
            q = expansion.absorb(q)
        appended = (
            kind.fit(tokens.of(k), None if v is None else tokens.of(v)) if layer.appends else None
        )
        step: Any = self._step if generated else type(batch).attend
        output: Tensor = step(batch, layer.number, kind.fit_keys(q), appended, **asked.logits)
        if layer.value_dim != kind.value_dim:
            output = output[..., : layer.value_dim]
        if expansion is not None:
            output = expansion.values(output.to(asked.v.dtype))
        return output
