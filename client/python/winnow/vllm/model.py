"""Finds the model that vLLM has built, and runs it outside vLLM's own forward pass."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from vllm.config import VllmConfig
from vllm.model_executor.models.interfaces import requires_raw_input_tokens

from winnow.vllm.refusals import refuse

_models: weakref.WeakSet[Module] = weakref.WeakSet()


@functools.cache
def watch_construction() -> None:
    """vLLM shows a back end its layers, but never the model. This notes those being built."""

    def note(parent: Module, name: str, child: Module | None) -> None:
        if hasattr(type(parent), "compute_logits"):
            _models.add(parent)

    torch.nn.modules.module.register_module_module_registration_hook(note)


def model_around(layer: Module) -> Module:
    """The outermost, since a multimodal model holds a language model."""
    holders = [model for model in _models if layer in model.modules()]
    refuse({"a model that generates no text": not holders})
    return max(holders, key=lambda model: len(list(model.modules())))


def layers_like(layer: Any, modules: Iterable[Module]) -> list[Any]:
    """Those of the modules that have the same back end as this layer."""
    return [one for one in modules if type(getattr(one, "impl", None)) is type(layer.impl)]


def run_model(model: Any, config: VllmConfig, ids: Tensor, positions: Tensor) -> Tensor:
    """The hidden states of text, from arguments of the kinds that vLLM compiled the model for."""
    kind = config.model_config
    embedded = kind.supports_multimodal_inputs or kind.enable_prompt_embeds
    hidden: Tensor = model(
        input_ids=ids if not embedded or requires_raw_input_tokens(model) else None,
        positions=positions,
        inputs_embeds=model.embed_input_ids(ids) if embedded else None,
        intermediate_tensors=None,
    )
    return hidden
