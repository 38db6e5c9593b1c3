"""Keys and values on a server."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from winnow._arrays import dtype_name
from winnow.client import Client
from winnow.results import Result
from winnow.selection import Prefill, Selection
from winnow.sequence import Sequence
from winnow.transformers.layout import KeysAndValues, Kind
from winnow.transformers.store import Batch, Store


class ServerStore(Store):
    def __init__(
        self,
        client: Client,
        name: str,
        kind: Kind,
        layers: int,
        scales: Tensor | None,
        **options: Any,
    ) -> None:
        """`options` are `Client.cache`'s."""
        super().__init__(kind)
        spec: dict[str, Any] = options | {
            "layers": layers,
            "kv_heads": kind.kv_heads,
            "head_dim": kind.head_dim,
            "value_dim": kind.value_dim,
            "value_in_key": kind.value_in_key,
            "dtype": dtype_name(kind.dtype),
            "window": kind.reach.window,
            "rollback": kind.reach.window and options.get("rollback"),
        }
        # Named by its spec, so that front-ends share it and never clash over it.
        fields = [f"{field}={value}" for field, value in sorted(spec.items()) if value]
        if scales is not None:
            fields.append(f"scales={hashlib.sha256(scales.numpy().tobytes()).hexdigest()[:12]}")
        self.cache = client.cache(" ".join([name, *fields]), channel_scales=scales, **spec)

    def create(self, count: int) -> list[Sequence]:
        return self.cache.create_sequences(count)

    def fork(self, sequences: list[Sequence]) -> list[Sequence]:
        return self.cache.fork(sequences)

    def truncate(self, sequences: list[Sequence], lengths: list[int]) -> None:
        self.cache.truncate(sequences, lengths)

    def release(self, sequences: list[Sequence]) -> None:
        self.cache.release(sequences)

    def forget(self, sequence: Sequence, count: int) -> None:
        """The server frees what lies behind a window by itself."""

    def read(self, sequence: Sequence, layer: int, start: int, stop: int) -> KeysAndValues:
        return sequence.read(layer, start, stop)

    def batch(
        self,
        sequences: list[Sequence],
        starts: list[int],
        counts: list[int],
        selection: Selection | Prefill | None,
    ) -> Batch:
        return ServerBatch(self, sequences, starts, counts, selection)


class ServerBatch(Batch):
    store: ServerStore

    def append(self, layer: int, k: Tensor, v: Tensor | None) -> None:
        self.store.cache.append(self.sequences, layer, *_on_host(k, v), lengths=self.counts)

    def attend(self, layer: int, q: Tensor, new: KeysAndValues | None, **logits: Any) -> Tensor:
        output: Tensor = self.call(layer, q, new, **logits).output
        return output.to(q.device, non_blocking=True)

    def call(self, layer: int, q: Tensor, new: KeysAndValues | None, **options: Any) -> Result:
        """As `attend`, with all of `Cache.step`'s options. The result is on the host."""
        cache = self.store.cache
        *arrays, options["sink_logits"] = _on_host(q, *new or (), options["sink_logits"])
        if q.is_cuda:
            shape = *q.shape[:2], cache.spec.value_dim
            options["out"] = torch.empty(shape, dtype=q.dtype, device="cpu", pin_memory=True)
        run: Any = cache.step if new else cache.attend
        result: Result = run(
            self.sequences, layer, *arrays, lengths=self.counts, selection=self.selection, **options
        )
        self.bytes_read += result.bytes_read
        self.dense_bytes += result.dense_bytes
        return result


def _on_host(first: Tensor, *others: Tensor | None) -> list[Any]:
    """Those of the first one's dtype leave a GPU in one copy, since each copy waits for it."""
    tensors: list[Any] = [first, *others]
    if not first.is_cuda:
        return tensors
    alike = [i for i, x in enumerate(tensors) if x is not None and x.dtype is first.dtype]
    packed = torch.cat([tensors[i].flatten() for i in alike])
    pinned = torch.empty_like(packed, device="cpu", pin_memory=True).copy_(packed)
    for i, part in zip(alike, pinned.split([tensors[i].numel() for i in alike]), strict=True):
        tensors[i] = part.view(tensors[i].shape)
    return tensors
