"""What a query reads."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from winnow import _native
from winnow._arrays import integer, member, real
from winnow.errors import InvalidArgumentError


@dataclass(frozen=True)
class Selection:
    """How many tokens each query token reads per KV head, and how it chooses them.

    Attributes:
        budget: The most tokens to read, all told. The default is 2,048. A context within the
            budget gets exact attention.
        ratio: In place of a budget, the share of the context to read.
        sinks: This many first tokens are always read. The default is 16.
        recent: And this many last tokens. The default is 64.
        shared: Make one selection for all KV heads.
        dense: Read everything, as `winnow.DENSE` does.
        mass: Stop short of the budget once each query head has an estimated this share of its
            attention, such as 0.95. It needs the `sketch` representation.
        method: "sample" draws single tokens and weights them. It needs `sketch`, and goes with
            neither `shared` nor `mass`. "blocks" takes the best blocks. The default is "sample"
            where that is possible, except in a server's `score`, or its call with `return_blocks`.
    """

    budget: int | None = None
    ratio: float | None = None
    sinks: int | None = None
    recent: int | None = None
    shared: bool = False
    dense: bool = False
    mass: float | None = None
    method: str | None = None

    def _to_native(self) -> _native.Selection:
        return _native.Selection(*self._checked)

    @cached_property
    def _checked(self) -> tuple[Any, ...]:
        return (
            integer(self.budget, "budget"),
            real(self.ratio, "ratio"),
            integer(self.sinks, "sinks"),
            integer(self.recent, "recent"),
            bool(self.shared),
            bool(self.dense),
            real(self.mass, "mass"),
            None if self.method is None else member(_native.Method, self.method, "method"),
        )


@dataclass(frozen=True)
class Prefill:
    """Sparse attention for the tokens of a long prompt. A server takes it in place of a selection.

    Attributes:
        mass: Each 128 neighbouring tokens read the fewest keys that hold this share of their
            attention, by an estimate. It is above 0 and below 1.
    """

    mass: float = 0.98

    def _to_native(self) -> _native.Selection:
        return _native.Selection.prefill(self._checked)

    @property
    def _checked(self) -> float:
        if (mass := real(self.mass, "mass")) is None:
            raise InvalidArgumentError("mass is None, and must be a number")
        return mass


DENSE = Selection(dense=True)
"""Exact attention over everything that a query can see."""
