"""Which of the server's caches holds each layer of a model."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig

from winnow._arrays import Array, dtype_name, reals
from winnow.cache import Cache
from winnow.client import Client
from winnow.errors import InvalidArgumentError

_OPTIONS = (
    "representation",
    "block_size",
    "rollback",
    "fp8",
    "host",
    "hot_tokens",
    "channel_scales",
)


def unsupported(what: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"Winnow cannot honour {what}")


class Place(NamedTuple):
    """A kind of layer, which is its window or None, and a layer's number among its kind."""

    window: int | None
    layer: int


class Layout:
    """A cache per kind of layer, each declared when its first keys show their shape."""

    def __init__(self, config: PreTrainedConfig, client: Client, options: dict[str, Any]) -> None:
        if unknown := options.keys() - _OPTIONS:
            raise InvalidArgumentError(
                f"attach has no option {min(unknown)!r}, and takes {', '.join(_OPTIONS)}"
            )
        self._client = client
        self._options = dict(options)
        self.channel_scales: Array | None = self._options.pop("channel_scales", None)
        self._model_type = config.model_type
        self._windows = _windows(config)
        self._caches: dict[int | None, Cache] = {}
        self.layers = len(self._windows)
        self.places = [Place(w, self._windows[:i].count(w)) for i, w in enumerate(self._windows)]
        if self.channel_scales is not None and len(self.channel_scales) != self.layers:
            raise InvalidArgumentError(
                f"channel_scales has {len(self.channel_scales)} entries, "
                f"and must have one for each of the {self.layers} layers"
            )

    @property
    def lacks_scales(self) -> bool:
        sketched = self._options.get("representation", "sketch") == "sketch"
        return sketched and self.channel_scales is None

    def cache(self, window: int | None, k: torch.Tensor, v: torch.Tensor) -> Cache:
        """k and v are [..., kv_heads, dim]."""
        if window not in self._caches:
            spec: dict[str, Any] = self._options | {
                "layers": self._windows.count(window),
                "kv_heads": k.shape[-2],
                "head_dim": k.shape[-1],
                "value_dim": v.shape[-1],
                "dtype": dtype_name(k.dtype),
                "window": window,
                "rollback": window and self._options.get("rollback"),
            }
            # Named by its spec, so that front-ends share it and never clash over it.
            fields = [f"{name}={value}" for name, value in sorted(spec.items()) if value]
            if self.channel_scales is not None:
                pairs = zip(self.channel_scales, self._windows, strict=True)
                own = np.stack([reals(x, "channel_scales") for x, w in pairs if w == window])
                spec["channel_scales"] = own
                fields.append(f"scales={hashlib.sha256(own.tobytes()).hexdigest()[:12]}")
            self._caches[window] = self._client.cache(" ".join([self._model_type, *fields]), **spec)
        return self._caches[window]


def _windows(config: PreTrainedConfig) -> list[int | None]:
    if config.is_encoder_decoder:
        raise unsupported(f"{config.model_type}, an encoder-decoder")
    text = config.get_text_config(decoder=True)
    window = getattr(text, "sliding_window", None)
    chunked = getattr(text, "attention_chunk_size", None)
    only = "sliding_attention" if window else "chunked_attention" if chunked else "full_attention"
    kinds = getattr(text, "layer_types", None) or [only] * text.num_hidden_layers
    windows = {"full_attention": None, "sliding_attention": window}
    if others := set(kinds) - windows.keys():
        raise unsupported(f"layers of type {min(others)}")
    return [windows[kind] for kind in kinds]
