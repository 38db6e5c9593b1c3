"""Drafts tokens with the model itself and sparse attention, for vLLM to verify.

A draft's keys and values go into the model's own pages, past the tokens that are certain. The exact
pass that follows writes over them.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import ChunkedLocalAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer, init_attn_backend
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import SpeculatorCudaGraphManager
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from winnow.drafting import CachedLayer, Pace
from winnow.vllm.attention import LayerAttention
from winnow.vllm.model import run_model
from winnow.vllm.refusals import refuse
from winnow.vllm.settings import read_settings

_SUBJECT = 'The speculative method "winnow"'
# Reading the verdicts stops the host until the GPU has caught up, so it is done seldom.
_ROUNDS_PER_READING = 8


class WinnowSpeculator(DraftModelSpeculator):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        refuse(
            {
                "a recurrent state": vllm_config.model_config.is_hybrid,
                "M-RoPE": vllm_config.model_config.uses_mrope,
                "LoRA": vllm_config.lora_config,
                "data parallelism": self.dp_size > 1,
                "kv_sharing_fast_prefill": vllm_config.cache_config.kv_sharing_fast_prefill,
            },
            _SUBJECT,
        )

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int64, device=device)

        self._nth_draft = zeros()
        # For each row of a batch: its tokens that are stored, and the most that it may have.
        self._stored, self._limits = zeros(self.max_num_reqs), zeros(self.max_num_reqs)
        # For each request, its drafts that await a verdict. Then the totals, accepted and rejected.
        self._awaiting, self._verdicts = zeros(self.max_num_reqs), zeros(2)
        self._rounds = 0

    def load_draft_model(self, target_model: Any, target_attn_layer_names: set[str]) -> Any:
        layers = [one for one in target_model.modules() if isinstance(one, AttentionLayerBase)]
        others = any(not isinstance(getattr(one, "impl", None), LayerAttention) for one in layers)
        refuse(
            {
                "layers on another back end: give --attention-backend CUSTOM": others,
                "attention in chunks": ChunkedLocalAttention in map(type, layers),
            },
            _SUBJECT,
        )
        selection = read_settings(self.vllm_config).selection
        self._pace = Pace(target_model, map(_cached_layer, layers), selection)
        return target_model

    def set_attn(
        self, model_state: Any, kv_cache_config: Any, *others: Any, **options: Any
    ) -> None:
        """The drafts get builders of their own, which know of no verifying, and so select."""
        super().set_attn(model_state, kv_cache_config, *others, **options)
        plain = copy.copy(self.vllm_config)
        plain.speculative_config = None
        self.attn_groups, *_ = init_attn_backend(kv_cache_config, plain, self.device)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        full = cudagraph_mode.decode_mode() == CUDAGraphMode.FULL
        self._graphs = SpeculatorCudaGraphManager(
            self.vllm_config,
            self.device,
            CUDAGraphMode.FULL_DECODE_ONLY if full else CUDAGraphMode.NONE,
            decode_query_lens={1: self.max_num_reqs},
            decode_request_sizes=self.vllm_config.get_draft_decode_cudagraph_request_sizes(),
        )

    def capture(self) -> None:
        def draft(rows: int, tokens: int, batches: Any, slots: Any, *_: Any, **__: Any) -> None:
            self._draft(rows, batches, slots)

        self._limits.zero_()
        self.idx_mapping.fill_(-1)
        state = self.model_state, self.input_buffers, self.block_tables, self.attn_groups
        self._graphs.capture(draft, *state, self.kv_cache_config, "Capturing drafts")

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        self._awaiting[req_index].zero_()

    def observe_verification(
        self, idx_mapping: Tensor, num_sampled: Tensor, num_rejected: Tensor
    ) -> None:
        super().observe_verification(idx_mapping, num_sampled, num_rejected)
        judged = self._awaiting[idx_mapping].minimum(num_sampled + num_rejected - 1).clamp(min=0)
        accepted = (num_sampled - 1).clamp(min=0).minimum(judged)
        self._verdicts += torch.stack([accepted.sum(), (accepted < judged).sum()])
        self._rounds += 1
        if self._rounds % _ROUNDS_PER_READING == 0:
            self._pace.record(*self._verdicts.tolist())
            self._verdicts.zero_()

    @torch.inference_mode()
    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,
        aux_hidden_states: Any,
        num_sampled: Tensor,
        num_rejected: Tensor,
        last_sampled: Tensor,
        next_prefill_tokens: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        *,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **others: Any,
    ) -> Tensor:
        rows, requests = input_batch.num_reqs, input_batch.idx_mapping
        drafts: Tensor = self.draft_tokens[:rows]
        if dummy_run:
            return drafts.zero_()

        length = int(input_batch.seq_lens_cpu_upper_bound[:rows].float().mean())
        count = self._pace.begin_round(num_speculative_tokens or 0, rows, length)
        # A row in the middle of its prompt has sampled nothing, and drafts nothing.
        drafting = (num_sampled > 0).long()
        self._awaiting[requests] = drafting * count
        if count > 0:
            self._copy_request_inputs(rows, requests, temperature, seeds)
            self.input_buffers.input_ids[:rows] = last_sampled[requests, 0]
            self._stored[:rows] = input_batch.seq_lens[:rows] - num_rejected
            self._limits.zero_()[:rows] = drafting * self.max_model_len
            self._draft_all(input_batch, count)

        # vLLM verifies a fixed number, so the rest are a guess that costs nothing: token 0.
        drafts[:, count:] = 0
        if self.draft_logits is not None:
            self.draft_logits.values[requests, count:] = -torch.inf
            self.draft_logits.values[requests, count:, 0] = 0
        return drafts

    def _draft_all(self, batch: InputBatch, count: int) -> None:
        rows = batch.num_reqs
        torch.arange(self.max_num_reqs + 1, out=self.input_buffers.query_start_loc)
        shape = self._graphs.dispatch(rows, rows, uniform_token_count=1, num_active_loras=0)
        bounds = batch.seq_lens_cpu_upper_bound
        batches = self._build_uniform_attn_metadata(shape, rows, 1, bounds, step=count)
        # Winnow writes by the table, so these only have to exist.
        slots = build_slot_mappings_by_layer(self.block_tables.slot_mappings, self.kv_cache_config)
        for nth in range(count):
            self._nth_draft.fill_(nth)
            if shape.cg_mode == CUDAGraphMode.FULL:
                self._graphs.run_fullgraph(shape)
            else:
                self._draft(rows, batches, slots)

    def _draft(self, rows: int, batches: Any, slots: Any) -> None:
        """One token for each row. A row at its limit is padding, and writes nothing."""
        buffers, position = self.input_buffers, self._stored[:rows] + self._nth_draft
        ids, positions = buffers.input_ids[:rows], buffers.positions[:rows]
        within = position < self._limits[:rows]
        positions.copy_(position * within)
        buffers.seq_lens[:rows] = (position + 1) * within
        with set_forward_context(batches, self.vllm_config, rows, slot_mapping=slots):
            hidden = run_model(self.model, self.vllm_config, ids, positions)
        sampling = self.idx_mapping[:rows], self.temperature, self.seeds
        tokens = self.sample_draft(hidden, positions, *sampling, self._nth_draft, self.draft_logits)
        self.draft_tokens[:rows].scatter_(1, self._nth_draft.expand(rows, 1), tokens[:, None])
        ids.copy_(tokens)


def _cached_layer(layer: Any) -> CachedLayer:
    latent = getattr(layer, "kv_lora_rank", None)
    dims = layer.num_kv_heads, layer.head_size, latent or layer.head_size_v, bool(latent)
    fp8 = layer.kv_cache_dtype.startswith("fp8")
    return CachedLayer(layer.sliding_window, *dims, layer.act_dtype, fp8)
