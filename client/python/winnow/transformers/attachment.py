"""Switches a model's attention to Winnow, and back."""

import contextlib
import weakref
from typing import Any, Self

import torch
from transformers import Cache as ModelCache
from transformers import DynamicCache, PreTrainedModel

from winnow._arrays import Array
from winnow.cache import Cache
from winnow.client import Client
from winnow.errors import InvalidArgumentError
from winnow.results import Result
from winnow.selection import Selection
from winnow.sequence import Sequence
from winnow.transformers import interfaces
from winnow.transformers.calibration import find_channel_scales
from winnow.transformers.forward import Forward
from winnow.transformers.history import History
from winnow.transformers.layout import Layout, unsupported


def attach(
    model: PreTrainedModel,
    client: Client,
    selection: Selection | None = None,
    **cache_options: Any,
) -> "Attachment":
    """A context manager, inside which the model keeps its KV cache in Winnow and none locally.

    Prompts get exact attention, and generated tokens `selection`. Every sequence is released on
    exit, or before that once nothing refers to the model's cache.

    Args:
        model: A causal language model.
        client: From `winnow.connect`.
        selection: The default is `Selection()`.
        **cache_options: `Client.cache`'s `representation`, `block_size`, `rollback`, `fp8`,
            `host` or `hot_tokens`, and `channel_scales` for all the model's layers. If those are
            not given, the first call finds them, with one more pass of the model.
    """
    return Attachment(model, client, selection, **cache_options)


class Attachment:
    """What `attach` returns.

    Attributes:
        selection: For generated tokens. It may be changed between calls of the model.
        bytes_read: What the attention of all generated tokens has read.
        dense_bytes: What dense attention would have read for them.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        client: Client,
        selection: Selection | None = None,
        **cache_options: Any,
    ) -> None:
        self.selection = selection
        self.bytes_read = 0
        self.dense_bytes = 0
        self._model = model
        self._layout = Layout(model.config, client, cache_options)
        self._histories: weakref.WeakSet[History] = weakref.WeakSet()
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        model, decoder = self._model, self._model.get_decoder()
        stock = decoder.config._attn_implementation
        if stock == interfaces.NAME:
            raise InvalidArgumentError("the model is already attached")
        decoder.set_attn_implementation(interfaces.NAME)
        if decoder.config._attn_implementation != interfaces.NAME:
            raise unsupported(f"{type(model).__name__}, which has no AttentionInterface")
        self._undo.callback(self._release)
        self._undo.callback(decoder.set_attn_implementation, stock)
        self._undo.enter_context(model.register_forward_pre_hook(self._begin, with_kwargs=True))
        self._undo.enter_context(model.register_forward_hook(_end, always_call=True))
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    @property
    def sequences(self) -> list[Sequence]:
        """All that it holds, such as to `move` those that are `draining`."""
        parts = (part for history in self._histories for part in history.parts.values())
        return [sequence for part in parts for sequence in part.sequences]

    @property
    def channel_scales(self) -> Array | None:
        """Each layer's, once the model has been called. Another `attach` can be given them."""
        return self._layout.channel_scales

    def adopt(self, cache: ModelCache, attention_mask: torch.Tensor | None = None) -> None:
        """Moves a `DynamicCache` to the server, as passing it to the model does.

        From then on `copy.deepcopy(cache)` is a fork, and `cache.crop` a truncation.
        """
        self._history_of(cache, attention_mask)

    def step(
        self, cache: Cache, sequences: list[Sequence], layer: int, *qkv: Any, **options: Any
    ) -> Result:
        """One layer's `Cache.step` for generated tokens. A subclass may watch it or change it."""
        result = cache.step(sequences, layer, *qkv, selection=self.selection, **options)
        self.bytes_read += result.bytes_read
        self.dense_bytes += result.dense_bytes
        return result

    def _history_of(self, cache: ModelCache, attention_mask: torch.Tensor | None) -> History:
        if cache.layers and isinstance(first := cache.layers[0], interfaces.RemoteLayer):
            if first.history not in self._histories:
                raise InvalidArgumentError("the cache belongs to another `attach`")
            return first.history
        if type(cache) is not DynamicCache or cache.offloading:
            raise unsupported(f"a {type(cache).__name__} or an offloaded cache")
        if self._layout.lacks_scales:
            self._layout.channel_scales = find_channel_scales(self._model, self._layout)
        history = History(self._layout, self._histories)
        if cache.get_seq_length() > 0:
            history.upload(cache, attention_mask)
        cache.layers = [interfaces.RemoteLayer(history, i) for i in range(self._layout.layers)]
        return history

    def _begin(
        self, model: PreTrainedModel, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if options.get("use_cache") is False:
            raise unsupported("use_cache=False")
        given = (x for x in (*arguments, *options.values()) if isinstance(x, ModelCache))
        if (cache := next(given, None)) is None:
            cache = options[interfaces.CACHE_ARGUMENT] = DynamicCache()
        history = self._history_of(cache, options.get("attention_mask"))
        interfaces.running.set(Forward(history, options.get("logits_to_keep"), self.step))
        return arguments, options

    def _release(self) -> None:
        interfaces.running.set(None)
        for history in list(self._histories):
            history.release()


def _end(model: PreTrainedModel, arguments: object, output: object) -> None:
    """PyTorch passes no output if the model raised."""
    forward = interfaces.running.get()
    interfaces.running.set(None)
    if isinstance(forward, Forward) and output is not None:
        forward.commit()
