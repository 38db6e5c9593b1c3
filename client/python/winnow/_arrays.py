"""Between the arrays that users hold and those that the extension takes and returns."""

import functools
import operator
import sys
from collections.abc import Iterable
from enum import Enum
from typing import Any, TypeAlias, TypeVar, overload

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from winnow.errors import InvalidArgumentError

Array: TypeAlias = Any
"""A NumPy array or a PyTorch tensor, of any strides and on any device."""

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_FLOATS = (np.dtype("float16"), np.dtype("float32"), np.dtype("float64"))
_NUMPY_DTYPES = {
    dtype.name: dtype for dtype in (BFLOAT16, *_FLOATS, *map(np.dtype, ("int32", "int64", "uint8")))
}
_UINT16 = np.dtype(np.uint16)


def is_torch(array: object) -> bool:
    """Whether it is a PyTorch tensor, without importing PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def dtype_name(dtype: object) -> str:
    """Such as "bfloat16", for a name or for a NumPy or PyTorch dtype."""
    return str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")


def to_numpy(array: Array, name: str) -> NDArray[Any]:
    """The array in host memory, without a copy if it is there already."""
    try:
        if is_torch(array):
            torch = sys.modules["torch"]
            if array.dtype == torch.bfloat16:
                bits = array.detach().cpu().view(torch.int16)
                return np.asarray(np.from_dlpack(bits).view(BFLOAT16))
            return np.from_dlpack(array.detach().cpu().resolve_neg())
        return np.asarray(array)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{name} cannot be read as an array: {error}") from error


def floats(array: Array, name: str) -> object:
    """A floating-point array, as the extension takes it, for one call.

    The usual kinds come first, since a microsecond here is paid three times in every layer.
    """
    if type(array) is np.ndarray and array.dtype is BFLOAT16 and array.flags.aligned:
        return array.view(_UINT16)
    if is_torch(array) and array.is_cpu and not array.is_neg():
        torch = sys.modules["torch"]
        if array.dtype in (torch.bfloat16, torch.float16) and array.layout is torch.strided:
            return torch.to_dlpack(array)
    values = to_numpy(array, name)
    if values.dtype in _FLOATS and values.flags.aligned:
        return values
    if values.dtype == BFLOAT16:
        return np.require(values.view(_UINT16), requirements="A")
    if (native := values.dtype.newbyteorder("=")) not in _FLOATS:
        raise InvalidArgumentError(
            f"{name} has dtype {values.dtype}, and must be float16, bfloat16, float32 or float64"
        )
    return np.require(values, native, "A")


def reals(array: Array, name: str) -> NDArray[np.float32]:
    """Numbers of any kind, as float32."""
    values = to_numpy(array, name)
    if not np.can_cast(values.dtype, np.float32, "same_kind"):
        raise InvalidArgumentError(f"{name} has dtype {values.dtype}, and must hold real numbers")
    return values.astype(np.float32)


def integers(array: Array, name: str) -> NDArray[Any]:
    """Integers of any width, as int32 or int64."""
    values = to_numpy(array, name)
    if values.size > 0 and values.dtype.kind not in "iu":
        raise InvalidArgumentError(f"{name} has dtype {values.dtype}, and must hold integers")
    if values.dtype.kind == "u":
        integer(values.max(initial=0), f"an entry of {name}")
    return np.require(values, np.int32 if values.dtype == np.int32 else np.int64, "A")


@overload
def integer(value: None, name: str) -> None: ...
@overload
def integer(value: int | np.integer[Any], name: str) -> int: ...
def integer(value: Any, name: str) -> int | None:
    """One integer of any kind, or None."""
    if value is None:
        return None
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgumentError(f"{name} is {value!r}, and must be an integer") from None
    if not -(2**63) <= number < 2**63:
        raise InvalidArgumentError(f"{name} is {number}, and must fit in 64 bits")
    return number


def real(value: Any, name: str) -> float | None:
    """One number of any kind, or None."""
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{name} is {value!r}, and must be a number") from None


_Member = TypeVar("_Member", bound=Enum)


def member(choices: Iterable[_Member], name: str, field: str) -> _Member:
    """One of an enum's members, by name."""
    named = {choice.name: choice for choice in choices}
    if not isinstance(name, str) or name not in named:
        raise InvalidArgumentError(f"{field} is {name!r}, and must be one of {', '.join(named)}")
    return named[name]


def per_item(values: Array, name: str, count: int) -> list[int]:
    """An integer for each of `count` sequences, from one for all or one for each."""
    if isinstance(values, int):
        return [integer(values, name)] * count
    array = integers(values, name)
    if array.ndim > 0 and array.shape != (count,):
        raise InvalidArgumentError(
            f"{name} has shape {list(array.shape)}, "
            f"and must have one entry for each of the {count} sequences"
        )
    return list(np.broadcast_to(array, count).tolist())


class Kind:
    """The library and the device in which results are returned."""

    def __init__(self, torch_device: Any = None) -> None:
        self._device = torch_device

    @staticmethod
    def of(array: Array) -> "Kind":
        return _kind(array.device) if is_torch(array) else _NUMPY

    def __call__(self, tensor: Any) -> Array:
        """From the extension's Tensor, or None."""
        if tensor is None:
            return None
        name, shape = tensor.dtype, tensor.shape
        if self._device is None:
            return np.ndarray(shape, _NUMPY_DTYPES[name], tensor)
        torch = sys.modules["torch"]
        if name == "bfloat16":
            result = torch.from_numpy(np.ndarray(shape, _UINT16, tensor)).view(torch.bfloat16)
        else:
            result = torch.from_numpy(np.ndarray(shape, _NUMPY_DTYPES[name], tensor))
        return result if self._device == result.device else result.to(self._device)


_NUMPY = Kind()
_kind = functools.cache(Kind)
