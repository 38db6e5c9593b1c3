"""Keys and values in this process, on the model's device."""

import itertools
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from winnow import paged
from winnow.selection import DENSE, Prefill, Selection
from winnow.transformers.layout import KeysAndValues, Kind
from winnow.transformers.store import Batch, Store

_FORGOTTEN = -1


class _Page(int):
    """A page's number, which returns to the free list once no sequence has it."""

    free: list[int]

    def __del__(self) -> None:
        self.free.append(int(self))


@dataclass
class _Sequence:
    pages: list[int] = field(default_factory=list)  # The same numbers serve every layer.
    shared: int = 0  # This many first pages may be a fork's too.
    forgotten: int = 0


class LocalStore(Store):
    """A pool that grows on demand, and goes with the last cache that uses it."""

    def __init__(self, kind: Kind, layers: int, scales: Tensor | None, **options: Any) -> None:
        """`options` are `paged.allocate`'s."""
        super().__init__(kind)
        self.lock = threading.RLock()
        self._spec: dict[str, Any] = options | kind._asdict()
        del self._spec["reach"]
        each = [None] * layers if scales is None else scales
        self.layers = [paged.allocate(1, channel_scales=own, **self._spec) for own in each]
        self._page_tokens = self.layers[0].page_tokens
        self._free = [0]

    def create(self, count: int) -> list[_Sequence]:
        return [_Sequence() for _ in range(count)]

    def fork(self, sequences: list[_Sequence]) -> list[_Sequence]:
        for one in sequences:
            one.shared = len(one.pages)
        return [_Sequence(one.pages.copy(), one.shared, one.forgotten) for one in sequences]

    def truncate(self, sequences: list[_Sequence], lengths: list[int]) -> None:
        for one, length in zip(sequences, lengths, strict=True):
            del one.pages[self._pages_for(length) :]

    def release(self, sequences: list[_Sequence]) -> None:
        for one in sequences:
            one.pages.clear()

    def forget(self, sequence: _Sequence, count: int) -> None:
        while sequence.forgotten < count // self._page_tokens:
            sequence.pages[sequence.forgotten] = _FORGOTTEN
            sequence.forgotten += 1

    def read(self, sequence: _Sequence, layer: int, start: int, stop: int) -> KeysAndValues:
        pages, (first, skipped) = self.layers[layer], divmod(start, self._page_tokens)
        numbers = list(map(int, sequence.pages[first : self._pages_for(stop)]))

        def rows(x: Tensor) -> Tensor:
            own = x.view(torch.uint8)[numbers].view(x.dtype).transpose(1, 2).flatten(0, 1)
            return own[skipped : skipped + stop - start]

        k, v = rows(pages.keys), rows(pages.values)
        if pages.fp8_scales is not None:
            scales = rows(pages.fp8_scales)
            k, v = k.float() * scales[..., :1], v.float() * scales[..., -1:]
        return k.to(pages.dtype), None if pages.value_in_key else v.to(pages.dtype)

    def batch(
        self,
        sequences: list[_Sequence],
        starts: list[int],
        counts: list[int],
        selection: Selection | Prefill | None,
    ) -> Batch:
        # A page that is to be written must be the sequence's alone.
        written = [start // self._page_tokens for start in starts]
        copying = [
            one
            for one, at in zip(sequences, written, strict=True)
            if at < min(one.shared, len(one.pages))
        ]
        lacking = [
            self._pages_for(start + count) - len(one.pages)
            for one, start, count in zip(sequences, starts, counts, strict=True)
        ]
        new = self._take(len(copying) + sum(lacking))
        if copying:
            copies = [new.pop() for _ in copying]
            pairs = [[one.pages[-1] for one in copying], copies]
            numbers = torch.tensor(pairs, dtype=torch.int32, device=self.kind.device)
            for pages in self.layers:
                paged.copy(pages, *numbers)
            for one, copy in zip(copying, copies, strict=True):
                one.pages[-1] = copy
        for one, at, count in zip(sequences, written, lacking, strict=True):
            one.shared = min(one.shared, at)
            one.pages += [new.pop() for _ in range(count)]
        return _Batch(self, sequences, starts, counts, selection)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_tokens)

    def _take(self, count: int) -> list[_Page]:
        if (lacking := count - len(self._free)) > 0:
            size = min(map(len, self.layers))
            # The spare eighth bounds both the waste and how often the pool is copied.
            self._grow(size, (size + lacking) * 9 // 8)
        taken = [_Page(self._free.pop()) for _ in range(count)]
        for page in taken:
            page.free = self._free
        return taken

    def _grow(self, size: int, larger: int) -> None:
        """A layer at a time, so that only one is ever held twice."""
        for number, old in enumerate(self.layers):
            new = paged.allocate(larger, channel_scales=old.channel_scales, **self._spec)
            for name in ("keys", "values", "sketches", "fp8_scales"):
                if (tensor := getattr(old, name)) is not None:
                    getattr(new, name)[:size] = tensor[:size]
            self.layers[number] = new
        self._free += range(size, larger)


class _Batch(Batch):
    store: LocalStore

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        count, width = len(self.sequences), max(len(one.pages) for one in self.sequences)
        self._lengths = list(map(sum, zip(self.starts, self.counts, strict=True)))
        table = np.full((count, width), _FORGOTTEN)
        for row, one in zip(table, self.sequences, strict=True):
            row[: len(one.pages)] = one.pages
        query_starts = list(itertools.accumulate(self.counts, initial=0))
        # One copy takes all three to the device.
        packed = np.concatenate([table.ravel(), self._lengths, query_starts], dtype=np.int32)
        parts = (
            torch.from_numpy(packed)
            .to(self.store.kind.device)
            .split([table.size, count, count + 1])
        )
        self._tensors = parts[0].view(count, width), parts[1], parts[2]
        self._plans: dict[tuple[int, int], paged.Plan] = {}
        self._traffic: list[int] = []

    def append(self, layer: int, k: Tensor, v: Tensor | None) -> None:
        pages = self.store.layers[layer]
        paged.append(self._plan(pages, k.shape[1]), pages, k, v)

    def attend(self, layer: int, q: Tensor, new: KeysAndValues | None, **logits: Any) -> Tensor:
        pages = self.store.layers[layer]
        plan = self._plan(pages, q.shape[1])
        run: Any = paged.step if new else paged.attend
        most_bytes, dense_bytes, most_blocks, block_bytes = self._traffic or self._count_traffic(
            plan
        )
        self.dense_bytes += dense_bytes
        if not isinstance(self.selection, Selection) or self.selection.mass is None:
            self.bytes_read += most_bytes
            output: Tensor = run(plan, pages, q, *new or (), layer=layer, **logits)
        else:
            output, blocks = run(
                plan, pages, q, *new or (), layer=layer, return_blocks=True, **logits
            )
            self.bytes_read += most_bytes - (most_blocks - (blocks >= 0).sum()) * block_bytes
        return output

    def _plan(self, pages: paged.Pages, q_heads: int) -> paged.Plan:
        key = q_heads, len(pages)  # The pool may have grown for a later batch.
        if key not in self._plans:
            reads: dict[str, Any] = {"selection": self.selection}
            if isinstance(self.selection, Prefill):
                prompts = torch.ones_like(self._tensors[1])
                reads = {"selection": DENSE, "prompts": prompts, "prefill": self.selection}
            self._plans[key] = paged.plan(
                pages,
                *self._tensors,
                q_heads=q_heads,
                window=self.store.kind.reach.window,
                max_query_tokens=max(self.counts),
                **reads,
            )
        return self._plans[key]

    def _count_traffic(self, plan: paged.Plan) -> list[int]:
        """Of one layer."""
        spans = zip(self.starts, self._lengths, strict=True)
        each = [plan._native().traffic_at(at + 1) for span in spans for at in range(*span)]
        *totals, _ = map(sum, zip(*each, strict=True))
        self._traffic = [*totals, each[0][-1]]
        return self._traffic
