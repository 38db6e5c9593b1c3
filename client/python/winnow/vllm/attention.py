"""What one of vLLM's attention layers calls."""

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionImpl, AttentionType, MLAAttentionImpl

from winnow.vllm.batches import Batch
from winnow.vllm.model import watch_construction
from winnow.vllm.refusals import check_engine, refuse
from winnow.vllm.server import Server
from winnow.vllm.settings import read_settings


class LayerAttention(AttentionImpl):
    """One layer's settings. The batch does the work.

    Attributes:
        logits: What `paged.attend` is told of them.
        channel_scales: None until they are found, and always in a draft model.
        scales_are_current: Whether they were found with the weights as they are now.
        server: Where its pages are, if not in vLLM's cache.
    """

    supports_pcp = False
    # vLLM asks the back end for a page's size once the layers are built, and does not say whose.
    newest_has_server: ClassVar[bool] = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        # This is the first that Winnow hears of an engine, and the weights are not loaded yet.
        config = get_current_vllm_config()
        connection = read_settings(config).server
        check_engine(config, has_server=bool(connection))
        multiple = 16 if kv_cache_dtype.startswith("fp8") else 8
        refuse(
            {
                "ALiBi": alibi_slopes is not None,
                f"heads of {head_size} channels, no multiple of {multiple}": head_size % multiple,
                **{f"attention with {name}": value is not None for name, value in others.items()},
            }
        )
        watch_construction()

        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, scale, kv_cache_dtype
        self.logits = {"scale": scale, "soft_cap": logits_soft_cap or None, "sink_logits": sinks}
        self.channel_scales: Tensor | None = None
        self.scales_are_current = False
        self.server = Server.of(config, connection) if connection else None
        LayerAttention.newest_has_server = bool(connection)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        self.scales_are_current = False
        if self.server:
            self.server.size_cache()

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> Tensor:
        if attn_metadata is None:  # vLLM is measuring its memory.
            return output.zero_()
        attn_metadata.attend(layer, query, [key, value], output)
        return output


class LatentAttention(LayerAttention, MLAAttentionImpl):
    """MLA. Prompts too attend over the latent, which is never expanded."""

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


@functools.cache
def _key_buffer(tokens: int, head_dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """All layers use it in turn. It stays in place, since a CUDA graph may be what fills it."""
    return torch.empty(tokens, 1, head_dim, dtype=dtype, device=device)
