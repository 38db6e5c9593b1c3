"""What one of vLLM's MLA layers calls."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.v1.attention.backend import MLAAttentionImpl
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import (
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)
from vllm.v1.attention.backends.mla.prefill.selector import get_mla_prefill_backend

from winnow.vllm.attention import LayerAttention
from winnow.vllm.batches import Batch


class UnusedPrefill(MLAPrefillBackend):
    """A layer must have a back end for prompts, and vLLM's own refuse most shapes and float32."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @classmethod
    def supports_dtype(cls, dtype: torch.dtype) -> bool:
        return True

    def run_prefill_new_tokens(self, *arguments: Any, **options: Any) -> NoReturn:
        raise AssertionError("a Batch sends every token to forward_mqa")

    run_prefill_context_chunk = run_prefill_new_tokens


class LatentAttention(LayerAttention, MLAAttentionImpl):
    """Prompts too attend over the latent, which is never expanded."""

    def __init__(
        self,
        *,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: torch.nn.Module,
        **others: Any,
    ) -> None:
        super().__init__(**others)
        config = get_current_vllm_config()
        _ensure_prefill_backend(config)
        # That fusion writes to the cache by itself, in vLLM's layout.
        config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False
        scheduler, speculation = config.scheduler_config, config.speculative_config
        drafting_slots = speculation.max_num_new_slots_for_drafting if speculation else 0
        tokens = scheduler.max_num_batched_tokens + drafting_slots * scheduler.max_num_seqs
        kind = config.model_config.dtype, config.device_config.device
        self._new_keys = _key_buffer(tokens, self.head_size, *kind)

    def do_kv_cache_update(self, kv_c_normed: Tensor, k_pe: Tensor, *others: Any) -> None:
        """This call has no tables, so it only leaves the keys where `forward_mqa` finds them."""
        keys = self._new_keys[: len(k_pe), 0]
        torch.cat([kv_c_normed, k_pe.flatten(1)], dim=1, out=keys)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_cache: Tensor, attn_metadata: Batch, layer: Any
    ) -> tuple[Tensor, None]:
        q = torch.cat(q, dim=2) if isinstance(q, tuple) else q
        output = q.new_empty(*q.shape[:2], layer.kv_lora_rank)
        attn_metadata.attend(layer, q, [self._new_keys], output)
        return output, None


def _ensure_prefill_backend(config: VllmConfig) -> None:
    """vLLM's choice stands if it has one, since a draft model on another back end shares it."""
    try:
        get_mla_prefill_backend(config)
    except ValueError:
        register_mla_prefill_backend(MLAPrefillBackendEnum.CUSTOM)(UnusedPrefill)
        config.attention_config.mla_prefill_backend = MLAPrefillBackendEnum.CUSTOM


@functools.cache
def _key_buffer(tokens: int, head_dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """All layers use it in turn. It stays in place, since a CUDA graph may be what fills it."""
    return torch.empty(tokens, 1, head_dim, dtype=dtype, device=device)
