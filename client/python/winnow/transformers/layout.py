"""How a model attends: its attention layers, and the kinds of page that they need."""

from typing import NamedTuple

import torch
from torch import Tensor

from winnow.drafting import CachedLayer
from winnow.errors import InvalidArgumentError

KeysAndValues = tuple[Tensor, Tensor | None]
"""[..., kv_heads, dim]. A latent is keys alone."""


def unsupported(what: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"Winnow cannot honour {what}")


class Reach(NamedTuple):
    """How far back a query sees: a window of tokens, its own chunk of them, or else all."""

    window: int | None = None
    chunk: int | None = None

    def first_seen(self, position: int) -> int:
        if self.window:
            return max(0, position - self.window + 1)
        return position - position % self.chunk if self.chunk else 0


class Kind(NamedTuple):
    """Layers of one kind share a store. Its dims are the model's, rounded up to what pages take."""

    reach: Reach
    kv_heads: int
    head_dim: int
    value_dim: int
    value_in_key: bool
    dtype: torch.dtype
    device: torch.device

    def cached(self, fp8: bool) -> CachedLayer:
        dims = self.kv_heads, self.head_dim, self.value_dim, self.value_in_key
        return CachedLayer(self.reach.window or self.reach.chunk, *dims, self.dtype, fp8)

    def fit_keys(self, x: Tensor) -> Tensor:
        """For queries too."""
        return self._fit(x, self.head_dim)

    def fit(self, k: Tensor, v: Tensor | None) -> KeysAndValues:
        return self.fit_keys(k), None if v is None else self._fit(v, self.value_dim)

    def _fit(self, x: Tensor, dim: int) -> Tensor:
        if x.dtype is not self.dtype or x.device != self.device:
            x = x.to(self.device, self.dtype)
        return x if x.shape[-1] == dim else torch.nn.functional.pad(x, (0, dim - x.shape[-1]))


class Layer(NamedTuple):
    """One attention layer.

    Attributes:
        source: The layer of the model's cache whose keys and values it sees.
        borrows: Whether an earlier layer put them there.
        number: Their layer in the store.
        appends: Whether it writes that. A layer that borrows does so too if its reach is limited,
            because a long call leaves behind what the call's first queries would see.
        head_dim: The model's own, as is `value_dim`.
    """

    kind: Kind
    source: int
    borrows: bool
    number: int
    appends: bool
    head_dim: int
    value_dim: int

    def from_cache(self, keys: Tensor, values: Tensor) -> KeysAndValues:
        """From what a model caches, [rows, kv_heads, columns, dim], to [rows, columns, ...]."""
        k, v = keys.transpose(1, 2), values.transpose(1, 2)
        return (torch.cat([k, v], dim=3), None) if self.kind.value_in_key else (k, v)


class Layout(NamedTuple):
    """The layers are in the order in which they attend. Scales are for those that append."""

    model_type: str
    layers: list[Layer]
    channel_scales: list[Tensor] | None

    @property
    def appending(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.appends]
