"""What vLLM asks of an attention back end before it builds a model."""

import dataclasses
from typing import ClassVar

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from winnow.vllm.attention import LayerAttention
from winnow.vllm.batches import BatchBuilder
from winnow.vllm.latent import LatentAttention
from winnow.vllm.layout import CACHE_LAYOUT, PAGE_TOKENS, STAND_IN_TOKEN_BYTES, row_bytes


class WinnowBackend(AttentionBackend):
    """vLLM refuses by name whatever a back end does not declare."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @classmethod
    def is_mla(cls) -> bool:
        """There is one name for two kinds of layer, so the model decides."""
        config = get_current_vllm_config_or_none()
        return bool(config and config.model_config.use_mla)

    @classmethod
    def get_impl_cls(cls) -> type[LayerAttention]:
        return LatentAttention if cls.is_mla() else LayerAttention

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        if LayerAttention.newest_has_server:
            return dataclasses.replace(
                spec, num_head_slots=1, state_content_bytes=STAND_IN_TOKEN_BYTES
            )
        return dataclasses.replace(spec, state_content_bytes=row_bytes(spec))

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: AttentionSpec | None = None) -> list[int]:
        """vLLM cuts a larger block into such pages, so any two engines' pages are alike."""
        return [PAGE_TOKENS]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return PAGE_TOKENS

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (CACHE_LAYOUT,)

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        """A checkpoint's scales go unused: FP8 pages have one for each key and value."""
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False
