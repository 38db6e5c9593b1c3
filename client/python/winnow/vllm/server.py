"""Keeps an engine's keys and values on a Winnow server.

vLLM still numbers the pages. Its own cache shrinks to a few bytes for each token, which nothing
reads, and is given the size at which it has as many pages as the server can hold.
"""

import copy
import functools
import weakref
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

import winnow
from winnow import paged
from winnow.vllm.layout import CACHE_LAYOUT, PAGE_TOKENS, STAND_IN_TOKEN_BYTES, row_bytes
from winnow.vllm.model import model_around
from winnow.vllm.refusals import WITH_SERVER, refuse

# What the server adds to a page, and to a layer, at most.
_PAGE_MARGIN_BYTES, _LAYER_MARGIN_BYTES = 1024, 1 << 20


class Server:
    """One worker's connection, which all its layers share."""

    def __init__(self, config: VllmConfig, connection: dict[str, Any]) -> None:
        self._config = config
        self._limit_bytes = config.cache_config.kv_cache_memory_bytes
        self._client = winnow.connect(**connection)
        weakref.finalize(self, self._client.close)
        self._pages: dict[str, paged.Pages] = {}

    @staticmethod
    def of(config: VllmConfig, connection: dict[str, Any]) -> "Server":
        """That of the engine's earlier layers, or a new one."""
        layers = config.compilation_config.static_forward_context.values()
        known = (getattr(getattr(layer, "impl", None), "server", None) for layer in layers)
        return next(filter(None, known), None) or Server(config, connection)

    def size_cache(self) -> None:
        """Once the weights are loaded, and before vLLM asks how much memory its cache may have."""
        refuse({"new weights, which need new channel scales": self._pages}, WITH_SERVER)
        config = self._config
        with set_current_vllm_config(config):
            layers = get_kv_cache_layer_configs(config)
            groups = get_global_kv_cache_groups(_with_layout(config), [layers])
        specs = [layer.spec for layer in layers.values()]
        page_bytes = sum(
            PAGE_TOKENS * spec.num_kv_heads * row_bytes(spec) + _PAGE_MARGIN_BYTES for spec in specs
        )
        workers = config.parallel_config.world_size_across_dp
        free_bytes = self._client.status().free_bytes // workers - len(specs) * _LAYER_MARGIN_BYTES
        pages = max(1, min(free_bytes, self._limit_bytes or free_bytes) // page_bytes)
        # The groups lie over each other in vLLM's memory, so the largest sets its size.
        width = max(len(group.layer_names) for group in groups)
        config.cache_config.kv_cache_memory_bytes = (
            pages * width * PAGE_TOKENS * STAND_IN_TOKEN_BYTES
        )

    def pages_of(self, layer: Any, spec: AttentionSpec, value_dim: int) -> paged.Pages:
        if layer.layer_name not in self._pages:
            if not self._pages:
                self._check_before_logits(model_around(layer))
            self._pages[layer.layer_name] = self._client.allocate_pages(
                len(layer.kv_cache),
                kv_heads=spec.num_kv_heads,
                head_dim=spec.head_size,
                value_dim=value_dim,
                value_in_key=spec.head_size_v == 0,
                dtype=layer.act_dtype,
                fp8=spec.dtype.itemsize == 1,
                channel_scales=layer.impl.channel_scales,
            )
        return self._pages[layer.layer_name]

    def _check_before_logits(self, model: torch.nn.Module) -> None:
        """A call that fails on a GPU only gives NaN, from which no token may be sampled."""
        heads = [one for one in model.modules() if isinstance(one, LogitsProcessor)]
        refuse({"a model that has no LogitsProcessor": not heads}, WITH_SERVER)
        for head in heads:
            head.register_forward_hook(functools.partial(_check, self._client))


def _with_layout(config: VllmConfig) -> VllmConfig:
    """A copy that has the cache's layout, which vLLM has yet to choose, from a list of one."""
    result = copy.copy(config)
    result.cache_config = copy.copy(config.cache_config)
    result.cache_config.kv_cache_layout = CACHE_LAYOUT.name
    return result


def _check(client: winnow.Client, head: Any, arguments: Any, logits: Any) -> None:
    if torch.cuda.is_initialized():
        if torch.cuda.is_current_stream_capturing():
            return
        torch.cuda.current_stream().synchronize()
    client.check()
