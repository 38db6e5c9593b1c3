"""Winnow behind transformers' three interfaces: for caches, masks and attention."""

from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import CacheLayerMixin
from transformers.generation.utils import ALL_CACHE_NAMES

from winnow.errors import InvalidArgumentError
from winnow.transformers.forward import ModelCall
from winnow.transformers.history import History
from winnow.transformers.layout import unsupported

NAME = "winnow"
# "past_key_values" in older versions of transformers, and "cache" in newer ones.
CACHE_ARGUMENT = ALL_CACHE_NAMES[0]

running: ContextVar[ModelCall | None] = ContextVar("running", default=None)

# Tensors that models hand to attention, and that do not change it.
_BYSTANDERS = {"position_ids", "cache_position", "token_type_ids"}


class RemoteLayer(CacheLayerMixin):
    """Stores nothing: new keys pass through to `attention`, which sends them along with q.

    A cache calls each of its layers in turn. They share a history, so the first acts for all.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, history: History, index: int) -> None:
        CacheLayerMixin.__init__(self)
        self.history = history
        self.index = index

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """The server's caches are declared by `attention`."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *others: Any, **options: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        forward = running.get()
        if forward is None or forward.history is not self.history:
            raise InvalidArgumentError("the cache is in Winnow, and works only inside its `attach`")
        if forward.awaited is not None:
            raise unsupported(f"layer {forward.awaited}, which does not use the AttentionInterface")
        forward.awaited = self.index
        return key_states, value_states

    def get_seq_length(self) -> int:
        return self.history.columns

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.history.columns + query_length, 0

    def crop(self, tokens: int) -> None:
        """Up to 0, removes that many tokens. Above 0, keeps that many, as before version 5.18."""
        if self.index == 0:
            self.history.crop(int(tokens if tokens > 0 else max(0, self.history.columns + tokens)))

    def reset(self) -> None:
        if self.index == 0:
            self.history.crop(0)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.index == 0:
            self.history.select(indices)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.index == 0:
            self.history.repeat(repeats)


class Mask(NamedTuple):
    """A causal mask, described in place of being built."""

    real: torch.Tensor | None  # bool [rows, columns]: false for padding.
    window: int | None


def mask(
    *,
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    **others: Any,
) -> Mask:
    # transformers withdraws this wherever it lays another pattern over the causal one.
    if not allow_is_causal_skip:
        raise unsupported("an attention mask that is not causal")
    return Mask(attention_mask, local_size)


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """query, key and value are [rows, heads, columns, dim]."""
    forward = running.get()
    if forward is None:
        raise InvalidArgumentError("call the model that was attached, not one of its parts")
    layer, forward.awaited = forward.awaited, None
    if layer is None:
        raise unsupported(f"{type(module).__name__}, which attends over keys that it did not cache")
    if not isinstance(attention_mask, Mask):
        raise unsupported("a ready-made attention mask: it must be [batch, tokens]")
    if attention_mask.window != forward.history.layout.places[layer].window:
        raise unsupported(f"layer {layer}'s window of {attention_mask.window}, against its config")
    if query.requires_grad:
        raise unsupported("gradients: call the model under torch.no_grad()")
    if not options.get("is_causal", getattr(module, "is_causal", True)):
        raise unsupported("is_causal=False")
    for name, option in options.items():
        asked = name in ("dropout", "output_attentions") and option
        if asked or (isinstance(option, torch.Tensor) and name not in _BYSTANDERS):
            raise unsupported(name)

    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    scale = q.shape[3] ** -0.5 if scaling is None else scaling
    logits = {"scale": scale, "soft_cap": softcap, "sink_logits": s_aux}
    return forward.attend(layer, q, k, v, attention_mask.real, **logits), None


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, mask)
