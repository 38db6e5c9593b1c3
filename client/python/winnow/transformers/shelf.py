"""A batch's rows in one store. A position counts a row's real tokens, and no padding."""

import copy
import itertools
from typing import NamedTuple

import torch

from winnow.errors import FailedPreconditionError, InvalidArgumentError
from winnow.selection import DENSE, Prefill, Selection
from winnow.transformers.layout import KeysAndValues
from winnow.transformers.store import Batch, Held, Store

# The largest block. A row that drops its first tokens keeps its blocks where they would have been.
_ALIGNMENT = 128


class _Run(NamedTuple):
    """A sequence that holds a row's tokens from `start` on."""

    start: int
    sequence: Held


class Filling(NamedTuple):
    """The first tokens of empty rows, which each layer takes in turn."""

    batch: Batch
    counts: list[int]

    def append(self, layer: int, rows: list[KeysAndValues]) -> None:
        """Of each row's tokens, it keeps the last that are within reach."""
        keys, values = [], []
        for (k, v), count in zip(rows, self.counts, strict=True):
            if len(k) < count:
                raise InvalidArgumentError(
                    f"a layer has {len(k)} of a row's tokens, and others {count}"
                )
            keys.append(k[len(k) - count :])
            values += [] if v is None else [v[len(k) - count :]]
        k, v = _joined(keys), _joined(values) if values else None
        self.batch.append(layer, *self.batch.store.kind.fit(k, v))


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


class Shelf:
    """A row is one sequence or, where attention is chunked, one for each chunk.

    With a limited reach, it keeps only what it needs to go back by `rollback` tokens.
    """

    def __init__(self, store: Store, rollback: int) -> None:
        self.store = store
        self._reach, self._rollback = store.kind.reach, rollback
        self._rows: list[list[_Run]] = []
        self._firsts: list[int] = []  # Each row's first position that is still held.

    @property
    def sequences(self) -> list[Held]:
        return [run.sequence for runs in self._rows for run in runs]

    def clear(self, rows: int = 0) -> None:
        """Leaves that many empty rows."""
        dropped, self._rows, self._firsts = self.sequences, [[] for _ in range(rows)], [0] * rows
        self._release(dropped)

    def fork(self) -> "Shelf":
        fork = copy.copy(self)
        fork._rows, fork._firsts = self._forked(self._rows), self._firsts.copy()
        return fork

    def select(self, chosen: list[int]) -> None:
        """Keeps these rows. The first use of each takes its sequences over, and the others fork."""
        old, repeated = self._rows, [row in chosen[:i] for i, row in enumerate(chosen)]
        forks = iter(self._forked([old[row] for row in itertools.compress(chosen, repeated)]))
        self._rows = [
            next(forks) if again else old[row] for row, again in zip(chosen, repeated, strict=True)
        ]
        self._firsts = [self._firsts[row] for row in chosen]
        self._release(
            [run.sequence for row, runs in enumerate(old) if row not in chosen for run in runs]
        )

    def batch(
        self, starts: list[int], counts: list[int], selection: Selection | Prefill | None
    ) -> Batch:
        """For `counts` new tokens in each row, from the positions `starts` on."""
        pieces = [
            (runs, begin, end)
            for runs, start, count in zip(self._rows, starts, counts, strict=True)
            for begin, end in itertools.pairwise(self._edges(start, start + count))
        ]
        chunk = self._reach.chunk
        opens = [begin % chunk == 0 or not runs if chunk else not runs for runs, begin, _ in pieces]
        created = iter(self.store.create(sum(opens)) if any(opens) else [])
        sequences, offsets = [], []
        for (runs, begin, _), is_new in zip(pieces, opens, strict=True):
            if is_new:
                runs.append(_Run(begin, next(created)))
            sequences.append(runs[-1].sequence)
            offsets.append(begin - runs[-1].start)
        return self.store.batch(
            sequences, offsets, [end - begin for _, begin, end in pieces], selection
        )

    def fill(self, lengths: list[int], given: list[int]) -> Filling | None:
        """Empty rows come to these lengths, from so many last tokens. None if none need be kept."""
        counts = [0] * len(lengths)
        for row, (length, count) in enumerate(zip(lengths, given, strict=True)):
            if length > 0:
                oldest = self._oldest(length)
                oldest -= oldest % _ALIGNMENT if self._reach.window else 0
                self._firsts[row] = max(oldest, length - count)
                counts[row] = length - self._firsts[row]
        return Filling(self.batch(self._firsts, counts, DENSE), counts) if any(counts) else None

    def trim(self, lengths: list[int]) -> None:
        """Lets go of what rows of these lengths no longer need."""
        for row, (runs, length) in enumerate(zip(self._rows, lengths, strict=True)):
            if (first := self._oldest(length)) > self._firsts[row]:
                self._firsts[row] = first
                while len(runs) > 1 and runs[1].start <= first:
                    self._release([runs.pop(0).sequence])
                self.store.forget(runs[0].sequence, first - runs[0].start)

    def check_truncation(self, lengths: list[int]) -> None:
        for length, first in zip(lengths, self._firsts, strict=True):
            if length > 0 and self._reach.first_seen(length) < first:
                raise FailedPreconditionError(
                    f"the cache cannot be cropped to {length} tokens: a window or a chunk has kept "
                    f"only those from {first} on, with a rollback of {self._rollback}"
                )

    def truncate(self, lengths: list[int]) -> None:
        dropped, cuts = [], {}
        for row, (runs, length) in enumerate(zip(self._rows, lengths, strict=True)):
            while runs and runs[-1].start >= length:
                dropped.append(runs.pop().sequence)
            if runs:
                cuts[row] = length - runs[-1].start
            self._firsts[row] = min(self._firsts[row], length)
        if cuts:
            self.store.truncate([self._rows[row][-1].sequence for row in cuts], list(cuts.values()))
        self._release(dropped)

    def read(self, row: int, layer: int, length: int) -> KeysAndValues | None:
        """What the next query of a row of this length sees, if anything."""
        if (first := max(self._firsts[row], self._reach.first_seen(length))) == length:
            return None
        start, sequence = self._rows[row][-1]
        return self.store.read(sequence, layer, first - start, length - start)

    def _oldest(self, length: int) -> int:
        return self._reach.first_seen(max(0, length - self._rollback))

    def _edges(self, begin: int, end: int) -> list[int]:
        """These two, and where chunks begin between them."""
        chunk = self._reach.chunk
        between = range(self._reach.first_seen(begin) + chunk, end, chunk) if chunk else ()
        return [begin, *between, end] if begin < end else []

    def _forked(self, rows: list[list[_Run]]) -> list[list[_Run]]:
        sequences = [run.sequence for runs in rows for run in runs]
        forks = iter(self.store.fork(sequences) if sequences else [])
        return [[_Run(run.start, next(forks)) for run in runs] for runs in rows]

    def _release(self, sequences: list[Held]) -> None:
        if sequences:
            self.store.release(sequences)
