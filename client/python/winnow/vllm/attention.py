"""What one of vLLM's attention layers calls."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionImpl, AttentionType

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
