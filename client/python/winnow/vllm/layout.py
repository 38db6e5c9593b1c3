"""Where Winnow's pages lie in vLLM's cache.

vLLM sees [pages, kv_heads, tokens, row]. A row is made long enough for a token's key, its value and
its share of the sketch, so that whatever copies a page copies the sketch too. Winnow does not use
the rows as such. Each head of a page holds all its keys, then its values, its FP8 scales and its
sketch.
"""

import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv, round_up
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from winnow import paged

CACHE_LAYOUT = KVCacheLayout.LBHNC
PAGE_TOKENS = 64
# What a token takes of vLLM's cache, in each layer, if the pages are on a server.
STAND_IN_TOKEN_BYTES = 4


def row_bytes(spec: AttentionSpec) -> int:
    return int(round_up(cdiv(sum(_section_bytes(spec)), PAGE_TOKENS), 4))


def view_pages(
    cache: Tensor, spec: AttentionSpec, value_dim: int, dtype: torch.dtype, scales: Tensor | None
) -> paged.Pages:
    """`dtype` is that of q, k and v."""
    sizes = _section_bytes(spec)
    heads = cache.view(torch.uint8).view(len(cache), spec.num_kv_heads, -1)
    keys, values, fp8_scales, sketches = heads[..., : sum(sizes)].split(sizes, dim=2)

    def rows(section: Tensor, stored: torch.dtype) -> Tensor:
        return section.view(stored).view(*section.shape[:2], PAGE_TOKENS, -1)

    keys = rows(keys, spec.dtype)
    return paged.Pages(
        keys,
        rows(values, spec.dtype) if values.numel() else keys[..., :value_dim],
        sketches,
        channel_scales=scales,
        fp8_scales=rows(fp8_scales, torch.float32) if fp8_scales.numel() else None,
        dtype=dtype,
    )


def _section_bytes(spec: AttentionSpec) -> list[int]:
    """A latent has no values of its own: its `head_size_v` is 0."""
    rows = [PAGE_TOKENS * dim * spec.dtype.itemsize for dim in (spec.head_size, spec.head_size_v)]
    scales_per_token = sum(map(bool, rows)) if spec.dtype.itemsize == 1 else 0
    scales = PAGE_TOKENS * scales_per_token * torch.float32.itemsize
    return [*rows, scales, paged.sketch_bytes(spec.head_size)]
