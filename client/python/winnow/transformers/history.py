"""What the server holds for one of a model's batches."""

import contextlib
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from winnow.cache import Cache
from winnow.errors import InvalidArgumentError, SequenceLostError, WinnowError
from winnow.sequence import Sequence
from winnow.transformers.layout import Layout


@dataclass
class Part:
    """The batch's sequences in the cache for one kind of layer."""

    cache: Cache
    sequences: list[Sequence]
    # Above 0 where a local cache had dropped what lay before its window.
    first_column: int = 0


class History:
    """transformers sees a rectangle of rows and columns. The server holds only its real tokens.

    Attributes:
        real: bool [rows, columns]: false for padding. A call of the model adds to it on success.
        parts: By window.
    """

    def __init__(self, layout: Layout, family: "weakref.WeakSet[History]") -> None:
        self.layout = layout
        self.real = torch.ones(0, 0, dtype=torch.bool)
        self.parts: dict[int | None, Part] = {}
        self._unfinished = False
        self._family = family
        family.add(self)
        self.release = weakref.finalize(self, _release, self.parts)

    def __deepcopy__(self, memo: object) -> "History":
        self._settle()
        fork = History(self.layout, self._family)
        fork.real = self.real
        for window, part in self.parts.items():
            forks = part.cache.fork(part.sequences)
            fork.parts[window] = Part(part.cache, forks, part.first_column)
        return fork

    @property
    def rows(self) -> int:
        return self.real.shape[0]

    @property
    def columns(self) -> int:
        return self.real.shape[1]

    def part(self, window: int | None, k: torch.Tensor, v: torch.Tensor) -> Part:
        """Where keys and values like these go."""
        if window not in self.parts:
            cache = self.layout.cache(window, k, v)
            self.parts[window] = Part(cache, cache.create_sequences(self.rows))
        return self.parts[window]

    def begin(self, rows: int) -> None:
        """Readies it for a call of the model. Each row is forked if the batch has grown."""
        self._settle()
        if self.columns == 0:
            _release(self.parts)
            self.real = torch.ones(rows, 0, dtype=torch.bool)
        elif rows % self.rows != 0:
            raise InvalidArgumentError(
                f"the batch has {rows} rows, and must have a multiple of the cache's {self.rows}"
            )
        elif rows > self.rows:
            self.repeat(rows // self.rows)
        self._unfinished = True

    def commit(self, real: torch.Tensor) -> None:
        self.real = torch.cat([self.real, real], dim=1)
        self._unfinished = False

    def upload(self, local: Any, attention_mask: torch.Tensor | None) -> None:
        """Fills an empty history from a DynamicCache that stock attention has written."""
        real = torch.ones(len(local.layers[0].keys), local.get_seq_length(), dtype=torch.bool)
        if attention_mask is not None:
            repeats = max(1, len(attention_mask) // len(real))
            real = attention_mask[::repeats, : real.shape[1]].bool().cpu()
        self.real = real
        for layer, (window, number) in zip(local.layers, self.layout.places, strict=True):
            k, v = layer.keys.transpose(1, 2), layer.values.transpose(1, 2)
            part = self.part(window, k, v)
            part.first_column = self.columns - k.shape[1]
            kept = real[:, part.first_column :]
            part.cache.append(part.sequences, number, k[kept], v[kept], lengths=kept.sum(1))

    def repeat(self, times: int) -> None:
        self.select(torch.arange(self.rows).repeat_interleave(times))

    def select(self, rows: torch.Tensor) -> None:
        """Keeps these rows. The first use of each takes its sequences over, and the others fork."""
        self._settle()
        chosen: list[int] = torch.arange(self.rows)[torch.as_tensor(rows).cpu()].tolist()
        pairs = [(row, row in chosen[:i]) for i, row in enumerate(chosen)]
        for part in self.parts.values():
            old = part.sequences
            forks = iter(part.cache.fork([old[row] for row, seen in pairs if seen]))
            part.sequences = [next(forks) if seen else old[row] for row, seen in pairs]
            part.cache.release([one for row, one in enumerate(old) if row not in chosen])
        self.real = self.real[chosen]

    def crop(self, columns: int) -> None:
        """Keeps the first columns."""
        self._settle()
        if columns < self.columns:
            self._truncate(columns)
            self.real = self.real[:, :columns]

    def _truncate(self, columns: int) -> None:
        # Only a window can refuse, so those go first and a refusal changes nothing.
        for window, part in sorted(self.parts.items(), key=lambda item: item[0] is None):
            if window and part.first_column and 0 < columns < part.first_column + window - 1:
                raise InvalidArgumentError(
                    f"the cache cannot be cropped to {columns} tokens: it came with a window of "
                    f"{window} that kept only those from {part.first_column} on"
                )
            part.cache.truncate(part.sequences, self.real[:, part.first_column : columns].sum(1))

    def _settle(self) -> None:
        """Undoes what a call of the model wrote before it failed."""
        if not self.release.alive:
            raise SequenceLostError("the cache was released at the end of its `attach`")
        if self._unfinished:
            self._truncate(self.columns)
            self._unfinished = False


def _release(parts: dict[int | None, Part]) -> None:
    while parts:
        _, part = parts.popitem()
        # If the server is out of reach, their leases free them.
        with contextlib.suppress(WinnowError):
            part.cache.release(part.sequences)
