"""Winnow behind transformers' interfaces for attention and masks."""

from abc import ABC, abstractmethod
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.generation.utils import ALL_CACHE_NAMES

from winnow.errors import InvalidArgumentError
from winnow.transformers.layout import Reach, unsupported
from winnow.transformers.masks import describe_mask, reaches_of

NAME = "winnow"
# "past_key_values" in older versions of transformers, and "cache" in newer ones.
CACHE_ARGUMENT = ALL_CACHE_NAMES[0]

# Tensors that models hand to attention, and that do not change it.
_BYSTANDERS = {
    "cache_position",
    "logits_to_keep",
    "mm_token_type_ids",
    "position_ids",
    "token_type_ids",
}


class Attention(NamedTuple):
    """What a layer asks for. q, k and v are the new tokens': [rows, columns, heads, dim]."""

    module: torch.nn.Module
    q: Tensor
    k: Tensor
    v: Tensor
    reaches: list[Reach]
    logits: dict[str, Any]  # scale, soft_cap and sink_logits.


class ModelCall(ABC):
    """Lasts from the model's first layer to its last."""

    @abstractmethod
    def attend(self, asked: Attention) -> Tensor:
        """[rows, columns, heads, value_dim]"""


running: ContextVar[ModelCall | None] = ContextVar("running", default=None)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """query, key and value are [rows, heads, columns, dim]."""
    if (call := running.get()) is None:
        raise InvalidArgumentError("call the model that was attached, not one of its layers")
    reaches = reaches_of(attention_mask)
    if query.requires_grad:
        raise unsupported("gradients: call the model under torch.no_grad()")
    if options.get("is_causal") is False:
        raise unsupported("is_causal=False")
    for name, option in options.items():
        asked = name in ("dropout", "output_attentions") and option
        if asked or (isinstance(option, Tensor) and name not in _BYSTANDERS):
            raise unsupported(name)

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    scale = q.shape[3] ** -0.5 if scaling is None else scaling
    logits = {"scale": scale, "soft_cap": softcap, "sink_logits": s_aux}
    return call.attend(Attention(module, q, k, v, reaches, logits)), None


AttentionInterface.register(NAME, torch.compiler.disable(_attention))
AttentionMaskInterface.register(NAME, torch.compiler.disable(describe_mask))
