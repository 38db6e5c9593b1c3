"""Finds a model's layout and channel scales, by watching one forward pass over random tokens.

A config does not tell which layers share their keys or cache a latent, nor what a model does to its
keys between the cache and attention. What the pass cannot account for is refused.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from winnow import paged
from winnow.errors import WinnowError
from winnow.transformers import interfaces
from winnow.transformers.caches import check_stock, new_cache
from winnow.transformers.interfaces import Attention, ModelCall
from winnow.transformers.latent import Expansion
from winnow.transformers.layout import Kind, Layer, Layout, Reach, unsupported
from winnow.transformers.prompt import attend_to_prompt

_TOKENS_FOR_SCALES = 1024
_TOKENS_FOR_LAYOUT = 8


@torch.no_grad()
def survey(
    decoder: PreTrainedModel, forward: Callable[..., Any], *, fp8: bool, find_scales: bool
) -> Layout:
    """`forward` is the decoder's own. This leaves PyTorch's seed alone."""
    config = decoder.config
    limits = (
        getattr(config, f"max_{name}", None) for name in ("position_embeddings", "target_positions")
    )
    tokens = _TOKENS_FOR_SCALES if find_scales else _TOKENS_FOR_LAYOUT
    # Some models count positions from 2.
    tokens = min([tokens, *(limit - 2 for limit in limits if limit and limit > 2)])
    seeded = torch.Generator().manual_seed(0)
    ids = torch.randint(config.vocab_size, (1, tokens), generator=seeded, device="cpu")

    call = _Survey(new_cache(config), 16 if fp8 else 8, find_scales)
    check_stock(call.cache)
    before = interfaces.running.set(call)
    try:
        output = forward(
            ids.to(decoder.device),
            use_cache=True,
            return_dict=True,
            **{interfaces.CACHE_ARGUMENT: call.cache},
        )
    except WinnowError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise unsupported(f"{config.model_type}, whose layers need more: {error!r}") from error
    finally:
        interfaces.running.reset(before)

    if unclaimed := call.unclaimed():
        raise unsupported(f"layer {unclaimed[0]}, which does not use the AttentionInterface")
    if not call.layers:
        raise unsupported(f"{config.model_type}, which has no attention over a KV cache")
    if not any(x is call.cache for x in output.values()):
        raise unsupported(f"{config.model_type}, which keeps a state outside its cache")
    for layer in call.layers:
        stock = call.cache.layers[layer.source]
        if stock.get_seq_length() != tokens:
            raise unsupported(f"{config.model_type}, which caches more than one key for each token")
        if (layer.kind.reach.window or layer.kind.reach.chunk or math.inf) > getattr(
            stock, "sliding_window", math.inf
        ):
            raise unsupported(f"{config.model_type}, whose cache drops keys that its mask allows")
    return Layout(config.model_type, call.layers, call.scales if find_scales else None)


class _Survey(ModelCall):
    """Attends beside the model, and compares what each layer asks for with what it has cached."""

    def __init__(self, cache: Cache, alignment: int, find_scales: bool) -> None:
        self.cache: Any = cache
        self.layers: list[Layer] = []
        self.scales: list[Tensor] = []
        self._alignment, self._find_scales = alignment, find_scales

    def unclaimed(self) -> list[int]:
        """The cache's layers that have keys, which no attention has used yet."""
        filled = (
            i for i, one in enumerate(self.cache.layers) if getattr(one, "keys", None) is not None
        )
        return [i for i in filled if all(layer.source != i for layer in self.layers)]

    def attend(self, asked: Attention) -> Tensor:
        q, k, v = asked.q[0], asked.k[0], asked.v[0]
        fresh = self.unclaimed()[-1:]
        sources = fresh or [layer.source for layer in self.layers]
        if (source := next((i for i in sources if self._holds(i, k, v)), None)) is not None:
            self._add(asked.reaches[0], source, q, k, v.shape[2], v.dtype, latent=False)
        elif not (fresh and hasattr(asked.module, "kv_b_proj") and self._add_latent(asked, *fresh)):
            name = type(asked.module).__name__
            raise unsupported(f"{name}, which attends over other keys or values than it cached")
        return attend_to_prompt(q.to(v.dtype), k.to(v.dtype), v, asked.reaches[0], **asked.logits)[
            None
        ]

    def _cached(self, source: int) -> tuple[Tensor, Tensor]:
        """[tokens, kv_heads, dim]. With a window, those are only the last tokens."""
        layer = self.cache.layers[source]
        return layer.keys[0].transpose(0, 1), layer.values[0].transpose(0, 1)

    def _holds(self, source: int, k: Tensor, v: Tensor) -> bool:
        pairs = zip(self._cached(source), (k, v), strict=True)
        return all(torch.equal(cached.to(x), x[-len(cached) :]) for cached, x in pairs)

    def _add_latent(self, asked: Attention, source: int) -> bool:
        latent, rotary = self._cached(source)
        q, k, v = (x[0, -len(latent) :] for x in (asked.q, asked.k, asked.v))
        expansion = Expansion(asked.module, q.shape[1], v.shape[2], latent)
        keys = torch.cat([latent, rotary], dim=2)
        if keys.shape[1] > 1 or not expansion.explains(q, k, v, keys):
            return False
        self._add(
            asked.reaches[0],
            source,
            expansion.absorb(q),
            keys,
            latent.shape[2],
            v.dtype,
            latent=True,
        )
        return True

    def _add(
        self,
        reach: Reach,
        source: int,
        q: Tensor,
        k: Tensor,
        value_dim: int,
        dtype: torch.dtype,
        *,
        latent: bool,
    ) -> None:
        if torch.is_autocast_enabled(k.device.type):
            dtype = torch.get_autocast_dtype(k.device.type)
        dims = k.shape[2], value_dim
        padded_key, padded_value = (dim + -dim % self._alignment for dim in dims)
        kind = Kind(reach, k.shape[1], padded_key, padded_value, latent, dtype, k.device)
        lender = next((layer for layer in self.layers if layer.source == source), None)
        if lender and lender.kind == kind and reach == Reach():
            self.layers.append(lender._replace(borrows=True, appends=False))
            return
        number = sum(layer.appends and layer.kind == kind for layer in self.layers)
        self.layers.append(Layer(kind, source, lender is not None, number, True, *dims))
        if self._find_scales:
            self.scales.append(paged.channel_scales(kind.fit_keys(q), kind.fit_keys(k)).cpu())
