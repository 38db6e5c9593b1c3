"""Gives SmolLM2 a few large key channels."""

import torch


def enlarge_key_channels(model, factor):
    """Queries shrink as much, so the model stays the same. RoPE mixes channels 32 apart."""
    factors = torch.ones(64)
    factors[[9, 27, 41, 59]] = factor
    for layer in model.model.layers:
        layer.self_attn.k_proj.weight.view(-1, 64, 576).mul_(factors[:, None])
        layer.self_attn.q_proj.weight.view(-1, 64, 576).div_(factors[:, None])
