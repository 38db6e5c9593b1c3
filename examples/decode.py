"""Stores a prompt, then decodes with sparse attention: python decode.py [ADDRESS]"""

import sys

import numpy as np

import winnow

LAYERS, Q_HEADS, KV_HEADS, DIM = 2, 8, 2, 64
random = np.random.default_rng(0)


def activations(tokens: int, heads: int) -> np.ndarray:
    """Stands in for a model."""
    return random.standard_normal((tokens, heads, DIM), np.float32)


with winnow.connect(*sys.argv[1:]) as client:
    cache = client.cache("example", layers=LAYERS, kv_heads=KV_HEADS, head_dim=DIM, dtype="float32")
    with cache.create_sequence() as sequence:
        for layer in range(LAYERS):
            k, v = activations(20_000, KV_HEADS), activations(20_000, KV_HEADS)
            cache.append([sequence], layer, k, v, lengths=[len(k)])

        for _ in range(8):
            for layer in range(LAYERS):
                q, k, v = (
                    activations(1, Q_HEADS),
                    activations(1, KV_HEADS),
                    activations(1, KV_HEADS),
                )
                result = cache.step(
                    [sequence], layer, q, k, v, selection=winnow.Selection(budget=1024)
                )

        share = result.bytes_read / result.dense_bytes
        print(f"{sequence.length()} tokens; the last step read {share:.0%} of the cache")
