"""Turns vLLM's description of a batch into plans."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.forward_context import get_forward_context
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from winnow import paged
from winnow.selection import DENSE
from winnow.vllm import scales
from winnow.vllm.layout import PAGE_TOKENS, view_pages
from winnow.vllm.model import layers_like
from winnow.vllm.refusals import check_layer, refuse
from winnow.vllm.settings import read_settings
from winnow.vllm.speculation import is_verified


@dataclasses.dataclass(eq=False)
class _Part:
    """Neighbouring sequences of a batch, with the arguments of their `paged.plan`."""

    tokens: slice
    tensors: tuple[Tensor, Tensor, Tensor]
    options: dict[str, Any]

    @staticmethod
    def of(
        common: CommonAttentionMetadata,
        begin: int,
        end: int,
        prompts: Tensor | None,
        **options: Any,
    ) -> "_Part":
        starts, own = common.query_start_loc_cpu[begin : end + 1].numpy(), slice(begin, end)
        query_starts = common.query_start_loc[begin : end + 1]
        tensors = (
            common.block_table_tensor[own, : cdiv(common.max_seq_len, PAGE_TOKENS)],
            common.seq_lens[own],
            query_starts - int(starts[0]) if begin > 0 else query_starts,
        )
        # The last part has the padding, and the bound that holds for every replay of a graph.
        is_last = end == common.num_reqs
        tokens = slice(int(starts[0]), common.num_actual_tokens if is_last else int(starts[-1]))
        options["max_query_tokens"] = int(
            common.max_query_len if is_last else np.diff(starts).max()
        )
        options["prompts"] = None if prompts is None else prompts[own]
        return _Part(tokens, tensors, options)

    def plan(self, layer: Any, pages: paged.Pages) -> paged.Plan:
        """The first layer of a forward pass makes it, so a CUDA graph holds the planning too."""
        plans = get_forward_context().additional_kwargs.setdefault("winnow", {})
        if (key := (self, layer.sliding_window)) not in plans:
            plans[key] = paged.plan(
                pages,
                *self.tensors,
                q_heads=layer.num_heads,
                window=layer.sliding_window,
                first_head=get_tensor_model_parallel_rank() * layer.num_kv_heads,
                **self.options,
            )
        plan: paged.Plan = plans[key]
        return plan


@dataclasses.dataclass
class Batch:
    """vLLM's "attention metadata", for the layers that have one table."""

    parts: list[_Part]
    pages_of: Callable[[Any], paged.Pages]
    layer_numbers: dict[str, int]

    # An MLA layer reads these, and then sends every token to `forward_mqa`.
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0
    decode: tuple[()] = ()

    def attend(self, layer: Any, q: Tensor, new: list[Tensor], output: Tensor) -> None:
        """`new` is k and v, or a latent. They are stored, unless the layer reads another's."""
        pages = self.pages_of(layer)
        plans = [(part.plan(layer, pages), part.tokens) for part in self.parts]
        if layer.kv_sharing_target_layer_name:
            new = []
        elif len(plans) > 1:
            # A prompt may begin with pages that the other part writes in this same pass.
            for plan, tokens in plans:
                paged.append(plan, pages, *(x[tokens] for x in new))
            new = []
        run: Any = paged.step if new else paged.attend
        options = {"layer": self.layer_numbers[layer.layer_name], **layer.impl.logits}
        for plan, tokens in plans:
            run(plan, pages, *(x[tokens] for x in (q, *new)), out=output[tokens], **options)


class BatchBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._selection, self._prefill, _ = read_settings(vllm_config)
        if is_verified(vllm_config):
            self._selection = DENSE  # Only the drafts select.
        self._all_layers = vllm_config.compilation_config.static_forward_context
        for layer in layers_like(self._all_layers[layer_names[0]], self._all_layers.values()):
            check_layer(layer)
        self._layer_numbers = {name: number for number, name in enumerate(self._all_layers)}
        self._views: dict[str, tuple[Tensor, paged.Pages]] = {}
        # A CUDA graph reads this, since it also serves a prompt's last chunk of one token.
        most_sequences = vllm_config.scheduler_config.max_num_seqs
        self._prompts = torch.zeros(most_sequences, dtype=torch.bool, device=device)
        self._update_scales()

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Batch:
        common = common_attn_metadata
        refuse({"attention that is not causal": common.causal is not True})
        self._update_scales()
        return Batch(
            parts=self._parts(common),
            pages_of=self._pages_of,
            layer_numbers=self._layer_numbers,
            num_actual_tokens=common.num_actual_tokens,
            num_decode_tokens=common.num_actual_tokens,
            num_decodes=common.num_reqs,
        )

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        """Each forward pass plans anew from vLLM's tensors, so there is nothing to update."""

    def _parts(self, common: CommonAttentionMetadata) -> list[_Part]:
        """vLLM puts long runs last. Prompts there get their own plan, which selects nothing."""
        count = common.num_reqs
        if common.is_prefilling is None:  # Any token may be a prompt's.
            return [_Part.of(common, 0, count, None, selection=DENSE)]
        flags = np.zeros(count, dtype=np.bool_)
        flags[: len(common.is_prefilling)] = common.is_prefilling[:count]
        prompts = async_tensor_h2d(flags, out=self._prompts[:count])
        cut, parts = len(np.trim_zeros(~flags, "b")), []
        if cut > 0:
            parts.append(_Part.of(common, 0, cut, prompts, selection=self._selection))
        if cut < count:
            reads = {"selection": DENSE, "prefill": self._prefill}
            parts.append(_Part.of(common, cut, count, prompts, **reads))
        return parts

    def _update_scales(self) -> None:
        layer = self._all_layers[self.layer_names[0]]
        if not (layer.is_draft_layer or layer.impl.scales_are_current):
            scales.find(layer, self.vllm_config, self.device)

    def _pages_of(self, layer: Any) -> paged.Pages:
        cache, pages = self._views.get(layer.layer_name, (None, None))
        if pages is None or cache is not layer.kv_cache:
            owner = self._all_layers[layer.kv_sharing_target_layer_name or layer.layer_name]
            spec, own_scales = self.kv_cache_spec, owner.impl.channel_scales
            value_dim = spec.head_size_v or layer.kv_lora_rank
            if server := owner.impl.server:
                pages = server.pages_of(owner, spec, value_dim)
            else:
                pages = view_pages(layer.kv_cache, spec, value_dim, layer.act_dtype, own_scales)
            self._views[layer.layer_name] = layer.kv_cache, pages
        return pages
