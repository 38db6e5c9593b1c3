"""One layer's keys, values and sketches."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from winnow import _kernels, _native
from winnow._arrays import Array, dtype_name, integer, member, reals
from winnow.errors import InvalidArgumentError
from winnow.paged._tensors import indices, tensor

_FP8 = torch.float8_e4m3fn

# An operator's arguments name such pages by a number.
ON_SERVERS: "weakref.WeakValueDictionary[int, Pages]" = weakref.WeakValueDictionary()


class Pages:
    """One layer's pages, as views of the caller's memory, which need not be cleared.

    The tensors may have any strides that keep each row contiguous and aligned to 16 bytes.

    Args:
        keys: [pages, kv_heads, page_tokens, head_dim].
        values: [pages, kv_heads, page_tokens, value_dim]. For MLA, `keys[..., :value_dim]`.
        sketches: uint8 [pages, kv_heads, sketch_bytes(...)].
        channel_scales: [kv_heads, head_dim], from `channel_scales`, or None for all ones. They must
            be finite and above 0, and not change while the pages hold keys.
        fp8_scales: If keys and values are float8_e4m3fn or uint8, float32
            [pages, kv_heads, page_tokens, 2], or 1 for MLA.
        dtype: That of q, k and v. It is needed only with FP8.
        block_size: The tokens that are selected together: 16, 32, 64 or 128.
        representation: What `sketches` holds: "sketch", "mean" or "min_max".
    """

    def __init__(
        self,
        keys: Tensor,
        values: Tensor,
        sketches: Tensor,
        *,
        channel_scales: Tensor | None,
        fp8_scales: Tensor | None = None,
        dtype: torch.dtype | None = None,
        block_size: int = 16,
        representation: str = "sketch",
    ) -> None:
        self.keys, self.values = tensor(keys, "keys", 4), tensor(values, "values", 4)
        self.sketches = tensor(sketches, "sketches")
        self.fp8_scales = None if fp8_scales is None else tensor(fp8_scales, "fp8_scales")
        if keys.element_size() == 1 and (fp8_scales is None or dtype is None):
            raise InvalidArgumentError("FP8 pages need both fp8_scales and the dtype of q, k and v")
        self.dtype = keys.dtype if dtype is None else _torch_dtype(dtype)
        self.block_size, self.representation = integer(block_size, "block_size"), representation
        self.device = keys.device
        self.channel_scales = _as_scales(channel_scales, keys.device)
        self.count, self.kv_heads, self.page_tokens, head_dim = keys.shape
        self.value_dim = values.shape[3]
        self.value_in_key = values.data_ptr() == keys.data_ptr()
        self._native = _kernels.view_pages(
            _as_stored(keys),
            _as_stored(values),
            sketches,
            fp8_scales,
            self.channel_scales,
            _dtype_number(self.dtype),
            self.block_size,
            _representation_number(representation),
        )
        self._operands = self._separate()
        self._describe(self.device, head_dim, fp8_scales is not None)

    def __len__(self) -> int:
        return self.count

    def _describe(self, place: object, head_dim: int, fp8: bool) -> None:
        """Pages that agree on this can share a plan."""
        keys = [self.count, self.kv_heads, self.page_tokens, head_dim]
        self._shape = (
            f"keys of {keys} on {place}, value_dim {self.value_dim}, "
            f"value_in_key {self.value_in_key}, {self.dtype}, fp8 {fp8}, "
            f"and {self.representation} in blocks of {self.block_size}"
        )

    def _device_for(self, given: object) -> torch.device:
        """Where a call with this table, or these page numbers, has its tensors."""
        return self.device

    def _separate(self) -> list[Tensor | None]:
        """The tensors for an operator. `torch.compile` refuses to change views of one buffer that
        differ in dtype. These never overlap, so DLPack gives each a storage of its own."""
        tensors = [self.keys, None if self.value_in_key else self.values]
        tensors += [self.sketches, self.fp8_scales]
        buffers = [x.untyped_storage().data_ptr() for x in tensors if x is not None]
        if len(set(buffers)) == len(buffers):
            return tensors
        return [x if x is None else from_dlpack(x) for x in tensors]

    def _flatten(self) -> tuple[Any, ...]:
        """As an operator's arguments."""
        layout = self.value_dim, self.dtype, self.block_size, self.representation
        return *self._operands, self.channel_scales, *layout, None

    @staticmethod
    def _take(arguments: list[Any]) -> "Pages":
        """Removes what `_flatten` gave from the start of an operator's arguments."""
        keys, values, sketches, fp8_scales, scales = arguments[:5]
        value_dim, dtype, block_size, kind, remote = arguments[5:10]
        del arguments[:10]
        if remote is not None:
            return ON_SERVERS[remote]
        values = keys[..., :value_dim] if values is None else values
        options = {"fp8_scales": fp8_scales, "dtype": dtype, "block_size": block_size}
        return Pages(keys, values, sketches, channel_scales=scales, **options, representation=kind)


def pages_schema(mutable: bool) -> str:
    """Of what `Pages._flatten` gives."""
    a, b, c, d = (f"Tensor({name}!)" if mutable else "Tensor" for name in "abcd")
    return (
        f"{a} keys, {b}? values, {c} sketches, {d}? fp8_scales, Tensor? channel_scales, "
        "int value_dim, ScalarType dtype, int block_size, str representation, SymInt? remote"
    )


PAGE_TENSORS = ("keys", "values", "sketches", "fp8_scales")


def _as_stored(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.dtype is _FP8 else x


def _as_scales(scales: Array | None, device: torch.device) -> Tensor | None:
    """Only scales that come from the host are checked, since reading a GPU's would stop it."""
    if scales is None:
        return None
    if not isinstance(scales, Tensor) or scales.is_cpu:
        values = reals(scales, "channel_scales")
        if (bad := values[~(np.isfinite(values) & (values > 0))]).size > 0:
            raise InvalidArgumentError(
                f"an entry of channel_scales is {bad[0]:g}, and must be finite and above 0"
            )
        scales = scales if isinstance(scales, Tensor) else torch.from_numpy(values)
    return scales.detach().to(device, torch.float32).contiguous()


def _dtype_number(dtype: object) -> int:
    return int(member(_native.DType, dtype_name(dtype), "dtype").value)


def _torch_dtype(dtype: object) -> torch.dtype:
    result: torch.dtype = getattr(torch, member(_native.DType, dtype_name(dtype), "dtype").name)
    return result


def _representation_number(name: str) -> int:
    return int(member(_native.Representation, name, "representation").value)


def channel_scales(q: Tensor, k: Tensor) -> Tensor:
    """A layer's channel scales, float32 [kv_heads, head_dim] on k's device.

    They keep a few large channels of q or k from drowning the others in the sketches. One forward
    pass over 1,024 random token ids is sample enough. It is read on the host.

    Args:
        q: [tokens, q_heads, head_dim], as attention gets it.
        k: [tokens, kv_heads, head_dim], likewise, and in the order of their positions.
    """
    sample = (tensor(x, name, 3).detach().cpu().float() for x, name in [(q, "q"), (k, "k")])
    scales = _kernels.find_channel_scales(*sample)
    return torch.tensor(scales, dtype=torch.float32, device=k.device).view(k.shape[1:])


def sketch_bytes(
    head_dim: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    page_tokens: int | None = None,
    block_size: int = 16,
    representation: str = "sketch",
) -> int:
    """The last dimension of `Pages.sketches`: what one KV head of one page needs."""
    return _kernels.sketch_bytes(
        integer(head_dim, "head_dim"),
        _dtype_number(dtype),
        integer(page_tokens, "page_tokens"),
        integer(block_size, "block_size"),
        _representation_number(representation),
    )


def allocate(
    count: int,
    *,
    kv_heads: int,
    head_dim: int,
    channel_scales: Tensor | None,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str | None = None,
    page_tokens: int | None = None,
    value_dim: int | None = None,
    value_in_key: bool = False,
    fp8: bool = False,
    block_size: int = 16,
    representation: str = "sketch",
) -> Pages:
    """New pages for one layer.

    Args:
        channel_scales: As in `Pages`.
        page_tokens: A multiple of 64 and of `block_size`. The default is the least.
        value_dim: The default is `head_dim`.
        value_in_key: MLA: the value is the key's first `value_dim` channels, so there is no v.
        fp8: Store keys and values as 8-bit floats. They still arrive in `dtype`.
    """
    dtype, block_size = _torch_dtype(dtype), integer(block_size, "block_size")
    page_tokens = max(64, block_size) if page_tokens is None else page_tokens
    value_dim = head_dim if value_dim is None else value_dim
    sizes = {"count": count, "kv_heads": kv_heads, "value_dim": value_dim}
    for name, size in sizes.items():
        if integer(size, name) < 1:
            raise InvalidArgumentError(f"{name} is {size}, and must be at least 1")
    if value_in_key and value_dim > head_dim:
        raise InvalidArgumentError(f"value_dim is {value_dim}, and head_dim only {head_dim}")
    layout: dict[str, Any] = {
        "dtype": dtype,
        "block_size": block_size,
        "representation": representation,
    }
    sketch = sketch_bytes(head_dim, page_tokens=page_tokens, **layout)

    def zeros(*shape: int, dtype: torch.dtype = _FP8 if fp8 else dtype) -> Tensor:
        return torch.zeros(count, kv_heads, *shape, dtype=dtype, device=device)

    keys = zeros(page_tokens, head_dim)
    values = keys[..., :value_dim] if value_in_key else zeros(page_tokens, value_dim)
    scales = zeros(page_tokens, 1 if value_in_key else 2, dtype=torch.float32) if fp8 else None
    sketches = zeros(sketch, dtype=torch.uint8)
    return Pages(keys, values, sketches, channel_scales=channel_scales, fp8_scales=scales, **layout)


def copy(pages: Pages, source: Tensor, target: Tensor) -> None:
    """Copies page `source[i]` to page `target[i]`, whole, for each i.

    No target may be named twice, or be another pair's source. A pair with a number that is out of
    range is left out.
    """
    device = pages._device_for(source)
    pairs = indices(source, "source", 1, device), indices(target, "target", 1, device)
    if torch.compiler.is_compiling():
        torch.ops.winnow.paged_copy(*pages._flatten(), *pairs)
    else:
        _kernels.copy(pages._native, *pairs)


@torch.library.custom_op(
    "winnow::paged_copy",
    mutates_args=PAGE_TENSORS,
    schema=f"({pages_schema(True)}, Tensor source, Tensor target) -> ()",
)
def _copy_operator(*arguments: Any) -> None:
    rest = list(arguments)
    _kernels.copy(Pages._take(rest)._native, *rest)
