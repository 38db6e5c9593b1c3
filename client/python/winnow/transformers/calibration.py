"""Finds a model's channel scales, from one forward pass over random tokens."""

import weakref
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from winnow import paged
from winnow.transformers import interfaces
from winnow.transformers.forward import ModelCall
from winnow.transformers.history import History
from winnow.transformers.layout import Layout
from winnow.transformers.prompt import attend_locally

TOKENS = 1024


class _Calibration(ModelCall):
    """Attends beside the model, and keeps nothing but each layer's scales."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(History(layout, weakref.WeakSet()))
        self.scales: dict[int, torch.Tensor] = {}

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        **options: Any,
    ) -> torch.Tensor:
        self.scales[layer] = paged.channel_scales(q[0], k[0]).cpu()
        window = self.history.layout.places[layer].window
        return attend_locally(q[0], k[0], v[0], window=window, **options)[None]


@torch.no_grad()
def find_channel_scales(model: PreTrainedModel, layout: Layout) -> list[torch.Tensor]:
    """For each layer of a model whose attention is Winnow's. It leaves PyTorch's seed alone."""
    config = model.config.get_text_config(decoder=True)
    tokens = min(TOKENS, getattr(config, "max_position_embeddings", None) or TOKENS)
    seeded = torch.Generator().manual_seed(0)
    ids = torch.randint(config.vocab_size, (1, tokens), generator=seeded, device="cpu")
    call, cache = _Calibration(layout), DynamicCache()
    cache.layers = [interfaces.RemoteLayer(call.history, i) for i in range(layout.layers)]
    before = interfaces.running.set(call)
    try:
        model.get_decoder().forward(ids.to(model.device), **{interfaces.CACHE_ARGUMENT: cache})
    finally:
        interfaces.running.reset(before)
    return [call.scales[layer] for layer in range(layout.layers)]
