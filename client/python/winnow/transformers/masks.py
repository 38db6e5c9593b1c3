"""Attention masks, which are described in place of being built."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from winnow.transformers.layout import Reach, unsupported

# Queries at a time, which bounds the memory for a mask that must be built after all.
_QUERIES = 256


class Mask(NamedTuple):
    """What a model's layers are handed as their mask."""

    real: Tensor | None  # bool [rows, columns]: false for padding.
    reaches: list[Reach]  # Those that give this mask. None does, if it is not causal.


def describe_mask(
    *,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    **pattern: Any,
) -> Mask:
    """The arguments are those of transformers' mask interface."""
    window, chunk = (
        getattr(pattern.get("config"), name, None)
        for name in ("sliding_window", "attention_chunk_size")
    )
    limited = [Reach(window=window)] * bool(window) + [Reach(chunk=chunk)] * bool(chunk)
    named = [reach for reach in limited if local_size in reach] if local_size else [Reach()]
    # transformers withdraws that permission wherever it lays another pattern over the causal one.
    # That may be a window, or a multimodal model's pattern, which is empty for text alone.
    if allow_is_causal_skip and len(named) == 1:
        return Mask(attention_mask, named)
    return Mask(
        attention_mask, [reach for reach in (Reach(), *limited) if _is_causal(reach, **pattern)]
    )


def _is_causal(reach: Reach, *, q_length: int, q_offset: int, **pattern: Any) -> bool:
    pattern["allow_is_bidirectional_skip"] = False
    keys = pattern["kv_offset"] + torch.arange(pattern["kv_length"], device=pattern["device"])
    for start in range(q_offset, q_offset + q_length, _QUERIES):
        queries = range(start, min(start + _QUERIES, q_offset + q_length))
        built = sdpa_mask(
            q_length=len(queries), q_offset=start, allow_is_causal_skip=False, **pattern
        )
        bounds = keys.new_tensor([(reach.first_seen(query), query) for query in queries])
        if built is None or (built != ((bounds[:, :1] <= keys) & (keys <= bounds[:, 1:]))).any():
            return False
    return True


def reaches_of(mask: object) -> list[Reach]:
    if not isinstance(mask, Mask):
        raise unsupported("a ready-made attention mask: it must be [batch, tokens]")
    if not mask.reaches:
        raise unsupported("an attention mask that is not causal")
    return mask.reaches


def real_tokens(given: object) -> Tensor | None:
    """bool [rows, columns] on the CPU, from whichever form of mask a decoder was given."""
    if isinstance(given, dict):
        given = next((one for one in given.values() if isinstance(one, Mask)), given)
    if given is not None and not (isinstance(given, Tensor) and given.dim() == 2):
        reaches_of(given)
    real = given.real if isinstance(given, Mask) else given
    return real.cpu().bool() if isinstance(real, Tensor) else None
