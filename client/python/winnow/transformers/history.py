"""What Winnow holds for one of a model's batches."""

import contextlib
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from winnow.errors import FailedPreconditionError, SequenceLostError, WinnowError
from winnow.transformers.layout import KeysAndValues, Kind, Layer, Layout
from winnow.transformers.shelf import Filling, Shelf


class History:
    """transformers sees a rectangle of rows and columns. The shelves hold only its real tokens.

    Attributes:
        real: bool [rows, columns]: false for padding. A call of the model adds to it on success.
        lengths: Each row's real tokens.
        recurrent: Whether the model's cache also holds states, which cannot be taken back.
    """

    def __init__(
        self, layout: Layout, shelves: dict[Kind, Shelf], family: "weakref.WeakSet[History]"
    ) -> None:
        self.layout, self.shelves = layout, shelves
        self.real = torch.ones(0, 0, dtype=torch.bool, device="cpu")
        self.lengths: list[int] = []
        self.recurrent = False
        self._unfinished = False
        self._family = family
        family.add(self)
        self.release = weakref.finalize(self, _release, shelves)

    def __deepcopy__(self, memo: object) -> "History":
        self.settle()
        fork = History(self.layout, {}, self._family)
        fork.real, fork.lengths, fork.recurrent = self.real, self.lengths, self.recurrent
        for kind, shelf in self.shelves.items():
            fork.shelves[kind] = shelf.fork()
        return fork

    @property
    def rows(self) -> int:
        return self.real.shape[0]

    @property
    def columns(self) -> int:
        return self.real.shape[1]

    def begin(self, rows: int) -> None:
        """Readies it for new columns. Only an empty one may get another number of rows."""
        if self.columns == 0:
            self.real, self.lengths = self.real.new_ones(rows, 0), [0] * rows
            for shelf in self.shelves.values():
                shelf.clear(rows)
        self._unfinished = True

    def commit(self, real: Tensor) -> None:
        """Those columns have been written in every layer."""
        lengths = [old + new for old, new in zip(self.lengths, real.sum(1).tolist(), strict=True)]
        self.real, self.lengths, self._unfinished = (
            torch.cat([self.real, real], dim=1),
            lengths,
            False,
        )
        for shelf in self.shelves.values():
            shelf.trim(lengths)

    def fill(self, real: Tensor, rows_of: Callable[[Layer], list[KeysAndValues]]) -> None:
        """Fills an empty history. `rows_of` gives each row's last real tokens in a layer."""
        self.begin(len(real))
        fillings: dict[Kind, Filling | None] = {}
        for layer in self.layout.appending:
            rows = rows_of(layer)
            if layer.kind not in fillings:
                given = [len(k) for k, _ in rows]
                fillings[layer.kind] = self.shelves[layer.kind].fill(real.sum(1).tolist(), given)
            if filling := fillings[layer.kind]:
                filling.append(layer.number, rows)
        self.commit(real)

    def select(self, rows: Tensor) -> None:
        """Keeps these rows, which may repeat."""
        self.settle()
        chosen: list[int] = torch.arange(self.rows)[torch.as_tensor(rows).cpu()].tolist()
        for shelf in self.shelves.values():
            shelf.select(chosen)
        self.real, self.lengths = self.real[chosen], [self.lengths[row] for row in chosen]

    def crop(self, columns: int) -> None:
        """Keeps the first columns."""
        self._unfinished &= columns > 0
        self.settle()
        if columns >= self.columns:
            return
        lengths = self.real[:, :columns].sum(1).tolist()
        for shelf in self.shelves.values():
            shelf.check_truncation(lengths)
        for shelf in self.shelves.values():
            shelf.truncate(lengths)
        self.real, self.lengths = self.real[:, :columns], lengths

    def settle(self) -> None:
        """Undoes what a call of the model wrote before it failed."""
        if not self.release.alive:
            raise SequenceLostError("the cache was released at the end of its `attach`")
        if self._unfinished and self.recurrent:
            raise FailedPreconditionError(
                "a call of the model failed, and the cache's recurrent states cannot be taken back"
            )
        if self._unfinished:
            for shelf in self.shelves.values():
                shelf.truncate(self.lengths)
            self._unfinished = False


def _release(shelves: dict[Kind, Shelf]) -> None:
    while shelves:
        # If the server is out of reach, their leases free them.
        with contextlib.suppress(WinnowError):
            shelves.popitem()[1].clear()
