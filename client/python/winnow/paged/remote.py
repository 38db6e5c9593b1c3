"""Pages that live on a server."""

import itertools
from typing import Any

import torch
from torch import Tensor

from winnow import _kernels, _native
from winnow._arrays import Array, dtype_name, integer, member, reals
from winnow.paged.pages import ON_SERVERS, Pages

_numbers = itertools.count(1)


class RemotePages(Pages):
    """What `Client.allocate_pages` returns. The server frees them once nothing refers to them.

    They have no tensors, and no device: their calls may be on any.
    """

    def __init__(
        self,
        client: _native.Client,
        count: int,
        *,
        kv_heads: int,
        head_dim: int,
        channel_scales: Array | None,
        dtype: object = "bfloat16",
        page_tokens: int | None = None,
        value_dim: int | None = None,
        value_in_key: bool = False,
        fp8: bool = False,
        block_size: int = 16,
        representation: str = "sketch",
    ) -> None:
        stored = member(_native.DType, dtype_name(dtype), "dtype")
        self.dtype = getattr(torch, stored.name)
        self.count, self.kv_heads = integer(count, "count"), integer(kv_heads, "kv_heads")
        head_dim = integer(head_dim, "head_dim")
        self.value_dim = head_dim if value_dim is None else integer(value_dim, "value_dim")
        self.value_in_key, self.representation = bool(value_in_key), representation
        self.block_size = integer(block_size, "block_size")
        self.page_tokens = (
            max(64, self.block_size) if page_tokens is None else integer(page_tokens, "page_tokens")
        )
        spec = _native.PageSpec(
            self.kv_heads,
            head_dim,
            stored,
            self.value_dim,
            self.value_in_key,
            bool(fp8),
            self.page_tokens,
            self.block_size,
            member(_native.Representation, representation, "representation"),
        )
        scales = None if channel_scales is None else reals(channel_scales, "channel_scales")
        self._native = _kernels.view_remote_pages(client.allocate_pages(spec, self.count, scales))
        self._describe("a server", head_dim, bool(fp8))

        # `torch.compile` keeps calls in order by the tensors that they change, so it gets two.
        self._stand_ins = torch.empty(1, device="cpu"), torch.empty(1, device="cpu")
        self._number = next(_numbers)
        ON_SERVERS[self._number] = self

    def _device_for(self, given: object) -> torch.device:
        return given.device if isinstance(given, Tensor) else torch.get_default_device()

    def _flatten(self) -> tuple[Any, ...]:
        keys, sketches = self._stand_ins
        layout = self.value_dim, self.dtype, self.block_size, self.representation
        return keys, None, sketches, None, None, *layout, self._number
