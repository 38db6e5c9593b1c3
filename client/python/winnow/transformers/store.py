"""Where keys and values are kept: in this process, or on a server."""

import contextlib
from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from winnow.selection import Prefill, Selection
from winnow.transformers.layout import KeysAndValues, Kind

Held = Any
"""A store's own record of one sequence."""


class Batch(ABC):
    """New tokens for some sequences, which each layer takes in turn.

    Tensors are [tokens, heads, dim], in the store's dims, with one sequence's after another's.

    Attributes:
        counts: How many each sequence gets.
        starts: How many it had.
        bytes_read: What its attention has read so far, and `dense_bytes` what dense would have.
    """

    def __init__(
        self,
        store: "Store",
        sequences: list[Held],
        starts: list[int],
        counts: list[int],
        selection: Selection | Prefill | None,
    ) -> None:
        self.store, self.sequences, self.starts, self.counts = store, sequences, starts, counts
        self.selection = selection
        self.bytes_read: int | Tensor = 0
        self.dense_bytes = 0

    @abstractmethod
    def append(self, layer: int, k: Tensor, v: Tensor | None) -> None: ...

    @abstractmethod
    def attend(self, layer: int, q: Tensor, new: KeysAndValues | None, **logits: Any) -> Tensor:
        """It first appends the `new` keys and values, if there are any."""


class Store(ABC):
    """The sequences of one kind of layer.

    Attributes:
        lock: To be held for as long as a batch is in use.
    """

    lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()

    def __init__(self, kind: Kind) -> None:
        self.kind = kind

    @abstractmethod
    def create(self, count: int) -> list[Held]: ...

    @abstractmethod
    def fork(self, sequences: list[Held]) -> list[Held]: ...

    @abstractmethod
    def truncate(self, sequences: list[Held], lengths: list[int]) -> None: ...

    @abstractmethod
    def release(self, sequences: list[Held]) -> None: ...

    @abstractmethod
    def forget(self, sequence: Held, count: int) -> None:
        """Its first tokens, this many, will never be read again."""

    @abstractmethod
    def read(self, sequence: Held, layer: int, start: int, stop: int) -> KeysAndValues: ...

    @abstractmethod
    def batch(
        self,
        sequences: list[Held],
        starts: list[int],
        counts: list[int],
        selection: Selection | Prefill | None,
    ) -> Batch: ...
