"""Turns the arguments of Cache's methods into the C++ client's."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from winnow import _native
from winnow._arrays import (
    Array,
    Kind,
    dtype_name,
    integers,
    is_torch,
    per_item,
    real,
    reals,
    to_numpy,
)
from winnow.errors import InvalidArgumentError
from winnow.results import CacheSpec
from winnow.selection import Prefill, Selection
from winnow.sequence import Sequence

Sequences: TypeAlias = Sequence | Iterable[Sequence]
Selections: TypeAlias = Selection | Prefill | Iterable[Selection | Prefill | None] | None
Integers: TypeAlias = int | Iterable[int] | Array


def listed(values: Any, kind: type, name: str, *, others: tuple[type, ...] = ()) -> list[Any]:
    """One value or several, as a list. They are of that kind, or of the `others`."""
    several = type(values) is list or (isinstance(values, Iterable) and not isinstance(values, str))
    items = list(values) if several else [values]
    if set(map(type, items)) == {kind}:
        return items
    for index, item in enumerate(items):
        if not isinstance(item, (kind, *others)):
            raise InvalidArgumentError(
                f"{name}[{index}] is of type {type(item).__name__}, "
                f"and must be a winnow.{kind.__name__}",
                [index],
            )
    return items


class Batch:
    """The sequences of a call, and each one's share of its tokens."""

    def __init__(
        self,
        sequences: Sequences,
        layer: Integers,
        lengths: Integers | None,
        selection: Selections = None,
    ) -> None:
        self._sequences: list[Sequence] = listed(sequences, Sequence, "sequences")
        count = len(self._sequences)
        self._layers = per_item(layer, "layer", count)
        self._lengths = [1] * count if lengths is None else per_item(lengths, "lengths", count)
        # The extension only views the options' arrays, so they are kept here.
        self._viewed: list[Array] = []

        self._selection = (
            selection._to_native() if isinstance(selection, Selection | Prefill) else None
        )
        self._selections: list[_native.Selection | None] = []
        if selection is not None and self._selection is None:
            each = listed(selection, Selection, "selection", others=(Prefill, type(None)))
            if len(each) != count:
                raise InvalidArgumentError(
                    f"selection has {len(each)} entries, "
                    f"and must have one for each of the {count} sequences"
                )
            self._selections = [one and one._to_native() for one in each]

    def items(self, positions: Integers | None = None) -> _native.Items:
        """`positions` are those of a write."""
        starts: list[int | None] = []
        if positions is not None:
            each = self.token_positions(positions)
            for item, row in enumerate(list(accumulate(self._lengths, initial=0))[:-1]):
                run = each[row : row + self._lengths[item]]
                starts.append(run[0] if run else None)
                if run and run != list(range(run[0], run[0] + len(run))):
                    raise InvalidArgumentError(
                        f"item {item}: the positions of a write must be consecutive", [item]
                    )
        natives = [sequence._native for sequence in self._sequences]
        return _native.Items(natives, self._layers, self._lengths, self._selections, starts)

    def token_positions(self, positions: Integers | None) -> list[int]:
        """A position per token, from that or from the first position of each item."""
        if positions is None:
            return []
        given: list[int] = integers(positions, "positions").reshape(-1).tolist()
        if len(given) == sum(self._lengths):
            return given
        if len(given) != len(self._lengths):
            raise InvalidArgumentError(
                f"positions has {len(given)} entries, and must have one for each of the "
                f"{sum(self._lengths)} tokens or for each of the {len(self._lengths)} sequences"
            )
        return [first + i for first, n in zip(given, self._lengths, strict=True) for i in range(n)]

    def options(
        self,
        *,
        scale: float | None,
        soft_cap: float | None,
        causal: bool,
        positions: Integers | None = None,
        sink_logits: Array | None = None,
        blocks: Array | None = None,
        tokens: Array | None = None,
        return_blocks: bool = False,
        return_mass: bool = False,
        return_tokens: bool = False,
    ) -> _native.AttentionOptions:
        sink_logits = None if sink_logits is None else reals(sink_logits, "sink_logits")
        blocks = None if blocks is None else integers(blocks, "blocks")
        tokens = None if tokens is None else integers(tokens, "tokens")
        self._viewed = [sink_logits, blocks, tokens]
        return _native.AttentionOptions(
            self._selection,
            real(scale, "scale"),
            real(soft_cap, "soft_cap"),
            sink_logits,
            self.token_positions(positions),
            bool(causal),
            blocks,
            tokens,
            bool(return_blocks),
            bool(return_mass),
            bool(return_tokens),
        )

    def note_written(self, k: Array) -> None:
        kind = Kind.of(k)
        for sequence in self._sequences:
            sequence._kind = kind


def check_out(out: Array, q: Array, spec: CacheSpec) -> None:
    """That an output will fit in `out`: afterwards would be too late for a step."""
    given = q if is_torch(q) else to_numpy(q, "q")
    shape, dtype = (*given.shape[:2], spec.value_dim), spec.dtype
    writable = is_torch(out) or (isinstance(out, np.ndarray) and out.flags.writeable)
    if not writable:
        raise InvalidArgumentError("out must be a writable NumPy array or a PyTorch tensor")
    if tuple(out.shape) != shape or dtype_name(out.dtype) != dtype:
        raise InvalidArgumentError(
            f"out is {dtype_name(out.dtype)} {list(out.shape)}, and must be {dtype} {list(shape)}"
        )
