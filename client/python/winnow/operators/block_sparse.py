"""Block-sparse matrices, which live on the server."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from winnow import _native
from winnow._arrays import Array, Kind, dtype_name, integer, integers, member, real
from winnow.errors import FailedPreconditionError, InvalidArgumentError
from winnow.operators import _call
from winnow.operators._call import Call, autocast, floats, optional_floats, seed_of
from winnow.operators.stored import Stored
from winnow.results import from_native

Size = tuple[int, int]


@dataclass(frozen=True)
class BlockIndex:
    """Where a matrix's blocks are. Rows and columns are counted in blocks.

    Attributes:
        positions: int32 [slots, 2], a row and a column.
        mask: bool [rows, columns].
        row_offsets: int32 [rows + 1], into `row_pairs`.
        row_pairs: int32 [slots, 2], a column and a slot, in row-major order.
        column_offsets: int32 [columns + 1], into `column_pairs`.
        column_pairs: int32 [slots, 2], a row and a slot, in column-major order.
    """

    positions: Array
    mask: Array
    row_offsets: Array
    row_pairs: Array
    column_offsets: Array
    column_pairs: Array


class BlockMatrix(Stored):
    """A matrix W, of which only some blocks are held, each in a slot. From `ops.block_sparse`.

    Attributes:
        shape: Its height and width.
        block: A block's.
        dtype: Such as "float32".
        slots: How many blocks it has.
    """

    def __init__(self, ops: _native.Operators, native: _native.BlockMatrix, kind: Kind) -> None:
        super().__init__(ops, native.handle)
        self._native = native
        self._kind = kind
        self.shape = (native.spec.height, native.spec.width)
        self.block = (native.spec.block_height, native.spec.block_width)
        self.dtype = native.spec.dtype.name
        self.slots = native.slots

    def matmul(
        self, x: Array, transpose: bool = True, *, values: Array | None = None, keep: bool = False
    ) -> Array:
        """x Wᵀ, as in a linear layer, or without `transpose`, x W.

        Args:
            x: [..., width], or without `transpose`, [..., height].
            values: [slots, *block] to use in place of W's own, such as a parameter to train.
        """
        x, values = autocast(x, values, dtype=self.dtype)
        call = Call(self._ops, keep, x, values)

        def backward(grad: Array, x: Array, values: Array) -> list[Array]:
            gradient = self.matmul(grad, not transpose, values=values)
            if not getattr(values, "requires_grad", False):
                return [gradient, None]
            views = floats(grad, "grad"), floats(x, "x")
            return [
                gradient,
                Kind.of(grad)(self._native.sampled_product(*views[:: 1 if transpose else -1])),
            ]

        guarded = self._unless_changed(call, backward, uses_own_values=values is None)
        views = floats(x, "x"), bool(transpose), optional_floats(values, "values")
        return call.result(self._on(keep).matmul(*views), guarded)

    def sampled_product(
        self, a: Array, b: Array, overwrite: bool = False, *, keep: bool = False
    ) -> Array | None:
        """aᵀ b on W's blocks, as [slots, *block]. With a = grad and b = x, `matmul`'s gradient.

        Args:
            a: [..., height].
            b: [..., width].
            overwrite: Makes the result W's values, and returns nothing.
        """
        a, b = autocast(a, b, dtype=self.dtype)
        views = floats(a, "a"), floats(b, "b")
        if overwrite and keep:
            raise InvalidArgumentError(
                "keep is True, but with overwrite there is no result to keep"
            )
        if overwrite:
            self._native.overwrite_with_product(*views)
            return None
        call = Call(self._ops, keep, a, b)

        def backward(grad: Array, a: Array, b: Array) -> list[Array]:
            return [
                Kind.of(grad)(self._native.matmul(floats(x, "x"), transpose, floats(grad, "grad")))
                for x, transpose in ((b, True), (a, False))
            ]

        guarded = self._unless_changed(call, backward, uses_own_values=False)
        return call.result(self._on(keep).sampled_product(*views), guarded)

    def index(self) -> BlockIndex:
        """Its mask, and its CSR and CSC indices."""
        index = from_native(BlockIndex, self._native.index(), self._kind)
        return BlockIndex(**vars(index) | {"mask": index.mask != 0})

    def values(self) -> Array:
        """[slots, *block]."""
        return self._kind(self._native.values())

    def set_values(self, values: Array) -> None:
        self._native.set_values(floats(values, "values"))

    def to_dense(self) -> Array:
        return self._kind(self._native.to_dense())

    def save(self, path: str | os.PathLike[str]) -> None:
        """As safetensors. The file appears whole or not at all."""
        self._native.save(os.fspath(path))

    def block_norm(self) -> Array:
        """Each slot's Frobenius norm, in float32, or in float64 for a matrix of that."""
        return self._kind(self._native.block_norm())

    def block_replace(self, moves: Array) -> None:
        """Moves slots, all at once or not at all. A move is (row, column, slot)."""
        self._native.block_replace(_tuples(moves, "moves", 3))

    def prune(self, ratio: float, seed: int = 0) -> Array:
        """Moves this share of the blocks, those of least norm, to free positions, with new values.

        Returns:
            bool [slots]: which stayed.
        """
        stayed = self._native.prune(real(ratio, "ratio") or 0, seed_of(seed))
        return self._kind(stayed) != 0

    def _on(self, keep: bool) -> _native.BlockMatrix:
        return self._native.keeping() if keep else self._native

    def _unless_changed(
        self, call: Call, backward: Callable[..., list[Array]], *, uses_own_values: bool
    ) -> Callable[..., list[Array]]:
        """`backward`, which raises if any client changes what it depends on from now on."""

        def state() -> object:
            if uses_own_values:
                return self._native.version()
            return Kind()(self._native.index().positions).tobytes()

        def guarded(*arguments: Array) -> list[Array]:
            gradients = backward(*arguments)
            if state() != before:
                raise FailedPreconditionError("the matrix has changed since the forward pass")
            return gradients

        before = state() if call.records else None
        return guarded


class BlockMatrices:
    """`ops.block_sparse`. Each side of a block is 16, 32, 64 or 128.

    `blocks` lists (row, column) pairs, counted in blocks. Slots start in row-major order.
    """

    def __init__(self, ops: _native.Operators) -> None:
        self._ops = ops

    def from_dense(
        self, dense: Array, block: int | Size = 32, blocks: Array | None = None
    ) -> BlockMatrix:
        """With all of its blocks, or those listed."""
        view = floats(dense, "dense")
        return self._create(np.shape(dense), block, dense, positions=blocks, dense=view)

    def from_mask(self, mask: Array, values: Array) -> BlockMatrix:
        """`values` is [slots, *block], with a slot for each non-zero element of the mask."""
        view = floats(values, "values")
        block = _pair(np.shape(values)[1:], "the shape of a slot of values")
        rows, columns = _pair(np.shape(mask), "the shape of mask")
        return self._create(
            (rows * block[0], columns * block[1]), block, values, mask=mask, values=view
        )

    def zeros(
        self,
        shape: Size,
        block: int | Size = 32,
        blocks: int | Array | None = None,
        *,
        dtype: object = "float32",
        seed: int = 0,
    ) -> BlockMatrix:
        """`blocks` may also be how many to choose at random."""
        return self._create(shape, block, None, dtype, seed, blocks)

    def random(
        self,
        shape: Size,
        block: int | Size = 32,
        blocks: int | Array | None = None,
        *,
        dtype: object = "float32",
        seed: int = 0,
    ) -> BlockMatrix:
        """As `zeros`, with standard normal values."""
        return self._create(shape, block, None, dtype, seed, blocks, random=True)

    def load(self, path: str | os.PathLike[str]) -> BlockMatrix:
        """What `BlockMatrix.save` wrote."""
        return BlockMatrix(self._ops, self._ops.load_matrix(os.fspath(path)), Kind())

    def adopt(self, handle: str) -> BlockMatrix:
        """A matrix that another client made, which lasts for as long as that client keeps it."""
        return BlockMatrix(self._ops, self._ops.adopt_matrix(handle.strip()), Kind())

    def _create(
        self,
        shape: object,
        block: int | Size,
        like: Array | None,
        dtype: object = None,
        seed: int = 0,
        positions: int | Array | None = None,
        mask: Array | None = None,
        dense: object = None,
        values: object = None,
        random: bool = False,
    ) -> BlockMatrix:
        if like is not None:
            dtype = like.dtype if hasattr(like, "dtype") else np.asarray(like).dtype
        spec = _native.BlockMatrixSpec(
            member(_native.DType, dtype_name(dtype), "dtype"),
            *_pair(shape, "shape"),
            *_pair([block] * 2 if np.ndim(block) == 0 else block, "block"),
        )
        count = integer(positions, "blocks") if isinstance(positions, int | np.integer) else None
        listed = None if positions is None or count is not None else _tuples(positions, "blocks", 2)
        flags = _call.optional_flags(mask, "mask")
        source = _native.BlockMatrixSource(
            listed, flags, count, dense, values, random, seed_of(seed)
        )
        native = self._ops.create_matrix(spec, source)
        return BlockMatrix(self._ops, native, _call.kind_of(like))


def _pair(sizes: object, name: str) -> Size:
    numbers = integers(sizes, name)
    if numbers.shape != (2,):
        raise InvalidArgumentError(f"{name} is {numbers.tolist()}, and must have two sizes")
    return int(numbers[0]), int(numbers[1])


def _tuples(array: Array, name: str, width: int) -> Array:
    """An empty list has no width of its own."""
    numbers = integers(array, name)
    return numbers if numbers.size > 0 else numbers.reshape(0, width)
