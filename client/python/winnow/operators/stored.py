"""What operators keep on the server."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from winnow import _native
from winnow._arrays import Array, Kind, integer
from winnow.errors import InvalidArgumentError


class Stored:
    """Something in the server's pool. It is released once nothing refers to it.

    As a context manager, it is released on exit.
    """

    def __init__(self, ops: _native.Operators, handle: _native.Handle) -> None:
        self._ops = ops
        self._handle = handle

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @property
    def handle(self) -> str:
        """The secret by which the protocol names it."""
        return str(self._handle)

    def release(self) -> None:
        """Frees it now. Releasing it again is no error."""
        self._ops.release(self._handle)


class Pattern(Stored):
    """Which keys each query is paired with, checked and indexed once. From `ops.pattern`."""


class StoredTensor(Stored):
    """An array on the server, from `ops.store` or `keep=True`. It never changes."""

    def __init__(self, ops: _native.Operators, native: _native.Tensor, kind: Kind) -> None:
        super().__init__(ops, native.handle)
        self._native = native
        self._kind = kind

    def __repr__(self) -> str:
        return f"StoredTensor(shape={self.shape}, dtype={self.dtype!r})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(Kind()(self._ops.read(self._native)), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._native.shape)

    @property
    def dtype(self) -> str:
        return self._native.dtype

    def read(self) -> Array:
        """Its elements, as the kind of array that it was made from."""
        return self._kind(self._ops.read(self._native))

    def reshape(self, *shape: Any) -> "StoredTensor":
        """The same memory in another shape, in which one size may be -1."""
        sizes = [integer(size, "shape") for size in np.ravel(np.array(shape, object))]
        count, others = math.prod(self.shape), -math.prod(sizes)
        if sizes.count(-1) == 1 and others > 0 and count % others == 0:
            sizes[sizes.index(-1)] = count // others
        if math.prod(sizes) != count or min(sizes, default=0) < 0:
            raise InvalidArgumentError(f"shape is {sizes}, and must have {count} elements")
        return StoredTensor(self._ops, self._native.reshape(sizes), self._kind)
