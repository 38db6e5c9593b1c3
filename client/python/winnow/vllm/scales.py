"""Finds every layer's channel scales, in one forward pass over random tokens from a fixed seed."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import MLAAttention
from vllm.utils.math_utils import cdiv

from winnow import paged
from winnow.selection import DENSE
from winnow.vllm.layout import PAGE_TOKENS
from winnow.vllm.model import layers_like, model_around, run_model
from winnow.vllm.refusals import refuse

_TOKENS = 1024


@torch.inference_mode()
def find(layer: Any, config: VllmConfig, device: torch.device) -> None:
    """For all of Winnow's layers in this one's model. All ranks must call it together."""
    model, kind = model_around(layer), config.model_config
    count = min(_TOKENS, kind.max_model_len, config.scheduler_config.max_num_batched_tokens)
    seeded = torch.Generator().manual_seed(0)
    ids = torch.randint(kind.get_vocab_size(), (count,), generator=seeded, device="cpu").to(device)
    positions = torch.arange(count, device=device)
    if kind.uses_mrope:
        positions = positions.repeat(kind.mrope_num_dims, 1)

    survey, layers = _Survey(), layers_like(layer, model.modules())
    with contextlib.ExitStack() as stack:
        for one in layers:
            stack.enter_context(patch.object(one, "forward", functools.partial(survey.run, one)))
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(set_forward_context(None, config, count, skip_compiled=True))
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # It runs only once.
        stack.enter_context(_ZeroedMemory())
        run_model(model, config, ids.int(), positions)
    missed = (one.layer_name for one in layers if not one.impl.scales_are_current)
    refuse({f"{name}, which a pass over text does not call": True for name in missed})


class _Survey:
    """Attends in the layers' place, over pages of its own, and notes their scales."""

    def __init__(self) -> None:
        self._pages: dict[str, paged.Pages] = {}

    def run(self, layer: Any, *arguments: Any, **options: Any) -> Tensor:
        call = inspect.signature(type(layer).forward).bind(layer, *arguments, **options)
        q, k, v = call.args[1:4]
        q = q.view(len(q), layer.num_heads, -1)
        if not isinstance(layer, MLAAttention):
            return self._attend(layer, q, k, v).flatten(1)

        # Here k is the latent, and v the keys' rotary channels.
        plain, rotary = q.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], dim=2)
        absorbed = torch.cat([torch.einsum("thp,hpl->thl", plain, layer.W_UK_T), rotary], dim=2)
        latents = self._attend(layer, absorbed, torch.cat([k, v.flatten(1)], dim=1), k)
        return torch.einsum("thl,hlv->thv", latents, layer.W_UV).flatten(1)

    def _attend(self, layer: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        tokens, impl = len(q), layer.impl
        if lender := layer.kv_sharing_target_layer_name:
            pages, new = self._pages[lender], []
        else:
            new = k, v = [x.reshape(tokens, layer.num_kv_heads, -1) for x in (k, v)]
            pages = self._pages[layer.layer_name] = paged.allocate(
                cdiv(tokens, PAGE_TOKENS),
                kv_heads=layer.num_kv_heads,
                head_dim=k.shape[2],
                value_dim=v.shape[2],
                dtype=q.dtype,
                device=q.device,
                channel_scales=None,
            )
            found = paged.channel_scales(q, k)
            # After new weights they change in place, since CUDA graphs know their address.
            earlier = impl.channel_scales
            impl.channel_scales = found if earlier is None else earlier.copy_(found)
        impl.scales_are_current = True

        batch: Any = [list(range(len(pages)))], [tokens], [0, tokens]
        reads = {"selection": DENSE, "window": layer.sliding_window}
        plan = paged.plan(pages, *batch, q_heads=layer.num_heads, **reads)
        run: Any = paged.step if new else paged.attend
        output: Tensor = run(plan, pages, q, *new, **impl.logits)
        return output


class _ZeroedMemory(TorchFunctionMode):
    """With no cache, some recurrent layers return memory that they never wrote."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **options or {})
        allocates = function in (torch.empty, torch.empty_like, Tensor.new_empty)
        return result.zero_() if allocates else result
