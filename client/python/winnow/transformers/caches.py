"""Winnow behind transformers' interface for caches."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig, cache_utils
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, LinearAttentionLayer

from winnow.errors import InvalidArgumentError
from winnow.transformers.forward import Forward
from winnow.transformers.history import History
from winnow.transformers.interfaces import running
from winnow.transformers.layout import KeysAndValues, Layer, unsupported

_STOCK_LAYERS = (
    DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


class StandIn(CacheLayerMixin):
    """Takes the place of a cache's layer, and stores nothing: new keys pass through to attention.

    A cache calls each of its layers in turn. They share a history, so the first acts for all.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, history: History, index: int, first: bool) -> None:
        self.history, self.index, self.first = history, index, first
        self.is_initialized = False

    def _refuse_tensors(self) -> NoReturn:
        raise InvalidArgumentError(
            "the cache's keys and values are in Winnow: copy it with copy.deepcopy, or `save` it"
        )

    keys = values = property(_refuse_tensors)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The history has its stores from the start."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self, key_states: Tensor, value_states: Tensor, *others: Any, **options: Any
    ) -> tuple[Tensor, Tensor]:
        if (forward := self._forward()) is None:
            raise InvalidArgumentError("the cache is in Winnow, and works only inside its `attach`")
        forward.note_cached(self.index, key_states, value_states)
        return key_states, value_states

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def get_seq_length(self) -> int:
        forward = self._forward()
        return forward.columns_in(self.index) if forward else self.history.columns

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def crop(self, tokens: int) -> None:
        """Up to 0, removes that many tokens. Above 0, keeps that many, as before version 5.18."""
        if self.first:
            self.history.crop(int(tokens if tokens > 0 else max(0, self.history.columns + tokens)))

    def reset(self) -> None:
        if self.first:
            self.history.crop(0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.first:
            self.history.select(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.first:
            self.history.select(torch.arange(self.history.rows).repeat_interleave(repeats))

    def _forward(self) -> Forward | None:
        call = running.get()
        return call if isinstance(call, Forward) and call.history is self.history else None


class HybridStandIn(StandIn, LinearAttentionLayer):
    """For a layer that has a recurrent state too, which stays in it."""

    is_compileable = False
    lazy_initialization = LinearAttentionLayer.lazy_initialization  # type: ignore[assignment]

    def __init__(self, history: History, index: int, first: bool, stock: object) -> None:
        vars(self).update(
            {name: x for name, x in vars(stock).items() if name not in ("keys", "values")}
        )
        StandIn.__init__(self, history, index, first)

    def crop(self, tokens: int) -> None:
        LinearAttentionLayer.crop(self, tokens)
        StandIn.crop(self, tokens)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        StandIn.reset(self)

    def reorder_cache(self, beam_idx: Any) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        StandIn.reorder_cache(self, beam_idx)


def new_cache(config: PreTrainedConfig) -> DynamicCache:
    cache = DynamicCache(config=config)
    cache.layer_class_to_replicate = DynamicLayer  # Some models have more layers than they say.
    return cache


def history_of(cache: Cache) -> History | None:
    layers = getattr(cache, "layers", [])
    return next((layer.history for layer in layers if isinstance(layer, StandIn)), None)


def check_stock(cache: Cache) -> None:
    if type(cache) is not DynamicCache:
        raise unsupported(f"a cache of type {type(cache).__name__}")
    if cache.offloading:
        raise unsupported("an offloaded cache")
    for layer in cache.layers:
        if isinstance(layer, CacheLayerMixin) and type(layer) not in _STOCK_LAYERS:
            raise unsupported(f"a cache with a {type(layer).__name__}")


def upload(cache: Any, history: History, real: Tensor | None) -> None:
    """Fills an empty history with what stock attention has written, if anything.

    `real` is a mask that covers those columns. It may have more, and repeat each row.
    """
    sources = {layer.source for layer in history.layout.layers}
    lengths = {source: int(cache.get_seq_length(source)) for source in sorted(sources)}
    if (columns := max(lengths.values())) == 0:
        return
    for layer in history.layout.layers:
        length = lengths[layer.source]
        kept = cache.layers[layer.source].keys.shape[2] if length else 0
        if length < columns or kept < columns - layer.kind.reach.first_seen(columns):
            raise InvalidArgumentError(
                f"layer {layer.source} of the cache has {min(kept, length)} tokens, "
                f"and another has {columns}: a cache that was pruned cannot be continued"
            )
    rows = len(cache.layers[min(sources)].keys)
    if real is None:
        real = torch.ones(rows, columns, dtype=torch.bool, device="cpu")
    if real.shape[1] < columns or len(real) % rows != 0:
        raise InvalidArgumentError(
            f"attention_mask has shape {list(real.shape)}, "
            f"and must cover the cache's {[rows, columns]}"
        )
    own = real[:: len(real) // rows, :columns]

    def rows_of(layer: Layer) -> list[KeysAndValues]:
        stock = cache.layers[layer.source]
        k, v = layer.from_cache(stock.keys, stock.values)
        kept = own[:, columns - k.shape[1] :]
        return [(k[row, at], None if v is None else v[row, at]) for row, at in enumerate(kept)]

    history.fill(own, rows_of)


def install(cache: Any, history: History, config: PreTrainedConfig) -> None:
    """Puts stand-ins in the place of a stock cache's attention layers."""
    layers = list(cache.layers or new_cache(config).layers)
    attending = sorted({layer.source for layer in history.layout.layers})
    layers += [DynamicLayer() for _ in range(attending[-1] + 1 - len(layers))]
    history.recurrent = any(isinstance(layer, LinearAttentionLayer) for layer in layers)
    for index in attending:
        place = history, index, index == attending[0]
        hybrid = isinstance(layers[index], LinearAttentionLayer)
        layers[index] = HybridStandIn(*place, layers[index]) if hybrid else StandIn(*place)
    cache.layers = layers
