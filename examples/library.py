"""Stores two prompts, then decodes with sparse attention, in this process: python library.py"""

import torch

import winnow
from winnow import paged

LAYERS, Q_HEADS, KV_HEADS, DIM = 2, 8, 2, 64
PAGES_PER_SEQUENCE = 320
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")


def activations(tokens: int, heads: int) -> torch.Tensor:
    """Stands in for a model."""
    return torch.randn(tokens, heads, DIM, dtype=torch.bfloat16)


# Once per model, from a pass over random tokens.
scales = [
    paged.channel_scales(activations(1024, Q_HEADS), activations(1024, KV_HEADS))
    for _ in range(LAYERS)
]

# The engine owns the pages, and decides which sequence has which.
layers = [
    paged.allocate(2 * PAGES_PER_SEQUENCE, kv_heads=KV_HEADS, head_dim=DIM, channel_scales=own)
    for own in scales
]
table = torch.randperm(2 * PAGES_PER_SEQUENCE).view(2, -1)

lengths = torch.tensor([20_000, 5_000])
plan = paged.plan(layers[0], table, lengths, torch.tensor([0, 20_000, 25_000]), q_heads=Q_HEADS)
for pages in layers:
    paged.append(plan, pages, activations(25_000, KV_HEADS), activations(25_000, KV_HEADS))

selection = winnow.Selection(budget=1024)
for _ in range(8):
    lengths += 1
    plan = paged.plan(
        layers[0], table, lengths, torch.arange(3), q_heads=Q_HEADS, selection=selection
    )
    for layer, pages in enumerate(layers):
        q, k, v = activations(2, Q_HEADS), activations(2, KV_HEADS), activations(2, KV_HEADS)
        output, tokens, weights = paged.step(plan, pages, q, k, v, layer=layer, return_tokens=True)

print(f"{lengths[0]} tokens; the last step read {(tokens[0, 0] >= 0).sum()}")
