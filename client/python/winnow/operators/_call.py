"""What all operators do with their arguments and results."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from winnow import _arrays, _native
from winnow._arrays import Array, Kind, is_torch, to_numpy
from winnow.errors import InvalidArgumentError
from winnow.operators.stored import Pattern, StoredTensor


def _unless_stored(convert: Callable[[Array, str], object]) -> Callable[[Array, str], Any]:
    def view(array: Array, name: str) -> Any:
        if array is None:
            return None
        return array._native if isinstance(array, StoredTensor) else convert(array, name)

    return view


def _any_numbers(array: Array, name: str) -> object:
    values = to_numpy(array, name)
    if values.dtype in (np.bool_, np.uint8):
        return values.view(np.uint8)
    return (_arrays.integers if values.dtype.kind in "iu" else _arrays.floats)(values, name)


def _flags(array: Array, name: str) -> object:
    values = to_numpy(array, name)
    if values.dtype.kind not in "biuf" and values.dtype != _arrays.BFLOAT16:
        raise InvalidArgumentError(f"{name} has dtype {values.dtype}, and must hold numbers")
    return np.asarray(values != 0).view(np.uint8)


optional_floats = _unless_stored(_arrays.floats)
optional_integers = _unless_stored(_arrays.integers)
optional_flags = _unless_stored(_flags)


def _required(view: Callable[[Array, str], Any]) -> Callable[[Array, str], Any]:
    def checked(array: Array, name: str) -> Any:
        if array is None:
            raise InvalidArgumentError(f"{name} is None, and must be an array")
        return view(array, name)

    return checked


floats = _required(optional_floats)
integers = _required(optional_integers)
numbers = _required(_unless_stored(_any_numbers))


def kind_of(array: Array) -> Kind:
    return array._kind if isinstance(array, StoredTensor) else Kind.of(array)


def seed_of(seed: int) -> int:
    """Any integer will do, as its low 64 bits."""
    if not isinstance(seed, int | np.integer):
        raise InvalidArgumentError(f"seed is {seed!r}, and must be an integer")
    return int(seed) % 2**64


def autocast(*values: Array, dtype: str | None = None) -> tuple[Array, ...]:
    """Under `torch.autocast`, gives tensors one dtype, as a matrix product would.

    That is `dtype`, or that of a value that is no tensor and so cannot change, or else autocast's.
    """
    if (first := next(filter(is_torch, values), None)) is None:
        return values
    torch = sys.modules["torch"]
    if not torch.is_autocast_enabled(first.device.type):
        return values
    fixed = dtype or next(
        (x.dtype for x in values if hasattr(x, "dtype") and not is_torch(x)), None
    )
    target = torch.get_autocast_dtype(first.device.type)
    target = target if fixed is None else getattr(torch, _arrays.dtype_name(fixed), target)
    eligible = (torch.float16, torch.bfloat16, torch.float32)
    return tuple(x.to(target) if is_torch(x) and x.dtype in eligible else x for x in values)


def _copy(array: Array) -> Array:
    if array is None or isinstance(array, StoredTensor | Pattern):
        return array
    return array.detach().clone() if is_torch(array) else np.array(array)


class Call:
    """One operator's call. `values` are the arguments that can have gradients.

    Attributes:
        ops: What to call.
        records: Whether autograd follows it.
        kind: What makes a result an array, like the first of the values, or a `StoredTensor`.
    """

    def __init__(self, ops: _native.Operators, keep: bool, *values: Array) -> None:
        self._values = values
        self._views: list[object] = []
        learning = [x for x in values if is_torch(x) and x.requires_grad]
        self.records = bool(learning) and sys.modules["torch"].is_grad_enabled()
        if keep and self.records:
            raise InvalidArgumentError(
                "keep is True, and autograd cannot follow a result that stays on the server: "
                "detach the arguments, or use torch.no_grad()"
            )
        kind = kind_of(learning[0] if self.records else values[0])
        self.ops = ops.keeping() if keep else ops
        self.kind = (lambda tensor: StoredTensor(ops, tensor, kind)) if keep else kind

    def pattern(self, **parts: Array) -> _native.SparsePattern:
        """From any of topk, groups, offsets and columns, of which one alone may be a `Pattern`."""
        given = [part for part in parts.values() if part is not None]
        if not any(isinstance(part, Pattern) for part in given):
            names = ("topk", "groups", "offsets", "columns")
            views = [optional_integers(parts.get(name), name) for name in names]
            return _native.SparsePattern(*self.hold(*views))
        if len(given) > 1:
            raise InvalidArgumentError(f"a Pattern takes the place of both {' and '.join(parts)}")
        return _native.SparsePattern.stored(given[0]._handle)

    def hold(self, *views: Any) -> tuple[Any, ...]:
        """Keeps alive what the extension's structs refer to."""
        self._views.append(views)
        return views

    def result(
        self,
        tensor: _native.Tensor,
        backward: Callable[..., Sequence[Array]],
        *constants: Array,
        with_result: bool = False,
    ) -> Array:
        """`backward(grad, *values, *constants)` gives a gradient for each of the values.

        It must refer to no array but through those arguments, which PyTorch could then not free.
        The constants, such as indices and masks, reach it as they are now. The result may follow.
        """
        result = self.kind(tensor)
        if not self.records:
            return result
        from winnow.operators._autograd import Attach

        return Attach.apply(
            lambda: result, backward, with_result, *self._values, *map(_copy, constants)
        )

    def gradients(self, tensors: list[_native.Tensor]) -> tuple[Array, ...]:
        return tuple(map(self.kind, tensors))


class Family:
    """Some of the operators, and the ways to store what they take."""

    def __init__(self, native: _native.Operators) -> None:
        self._native = native

    def store(self, array: Array) -> StoredTensor:
        """Uploads an array of floats, integers or booleans, to be used in many calls."""
        return StoredTensor(
            self._native, self._native.store(numbers(array, "array")), Kind.of(array)
        )

    def pattern(
        self,
        *,
        keys: int,
        topk: Array | None = None,
        groups: Array | None = None,
        offsets: Array | None = None,
        columns: Array | None = None,
    ) -> Pattern:
        """Stores a pattern, which any operator then takes in place of its indices.

        Args:
            keys: How many keys each matrix has.
            topk: [..., queries, n], or with `groups`, [..., clusters, n].
            groups: [..., queries].
            offsets: [..., queries + 1]. With `columns`, in place of `topk`.
            columns: [..., n].
        """
        call = Call(self._native, False, None)
        parts = call.pattern(topk=topk, groups=groups, offsets=offsets, columns=columns)
        handle = self._native.store_pattern(parts, _arrays.integer(keys, "keys"))
        return Pattern(self._native, handle)
