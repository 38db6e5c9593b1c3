"""Which of the server's caches holds each layer of a model."""

from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from winnow._arrays import dtype_name
from winnow.cache import Cache
from winnow.client import Client
from winnow.errors import InvalidArgumentError

_OPTIONS = ("representation", "block_size", "rollback", "fp8", "host", "hot_tokens")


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
        self._options = options
        self._model_type = config.model_type
        self._windows = _windows(config)
        self._caches: dict[int | None, Cache] = {}
        self.layers = len(self._windows)
        self.places = [Place(w, self._windows[:i].count(w)) for i, w in enumerate(self._windows)]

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
            # Named by its shape, so that front-ends share it and never clash over it.
            fields = (f"{name}={value}" for name, value in sorted(spec.items()) if value)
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
