"""A plain decoder of Llama 3.1 8B's shape, with random weights, whose attention is given to it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from workload import GQA, normal

LAYERS = 32
WIDTH = GQA.q * GQA.dim
HIDDEN = 14_336
VOCABULARY = 128_256
ROPE_BASE = 500_000

torch._dynamo.config.recompile_limit = 64  # Each number of tokens is compiled anew.

Attend = Callable[[int, Tensor, Tensor], Tensor]
"""Takes a layer's number, q [batch, q_heads, dim] and kv [batch, 2, kv_heads, dim]."""


class _Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate_and_up: Tensor
    down: Tensor


def _matrix(rows: int, columns: int) -> Tensor:
    return normal(rows, columns).mul_(columns**-0.5)


def _gain() -> Tensor:
    return 1 + normal(WIDTH) / 10


@torch.compile(fullgraph=True, dynamic=False)
def _embed(table: Tensor, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    exponents = torch.arange(0, GQA.dim, 2, device=tokens.device) / GQA.dim
    angles = positions[:, None, None] * ROPE_BASE**-exponents
    return table[tokens], angles.cos(), angles.sin()


@torch.compile(fullgraph=True, dynamic=False)
def _before_attention(layer: _Layer, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    heads = linear(rms_norm(x, [WIDTH], layer.attention_norm), layer.qkv).unflatten(
        1, (-1, GQA.dim)
    )
    low, high = heads.float().chunk(2, 2)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], 2).to(x.dtype)
    is_value = torch.arange(heads.shape[1], device=x.device)[:, None] >= GQA.q + GQA.kv
    heads = torch.where(is_value, heads, rotated)
    return heads[:, : GQA.q], heads[:, GQA.q :].unflatten(1, (2, GQA.kv))


@torch.compile(fullgraph=True, dynamic=False)
def _after_attention(layer: _Layer, x: Tensor, attended: Tensor) -> Tensor:
    x = x + linear(attended, layer.output)
    gate, up = linear(rms_norm(x, [WIDTH], layer.mlp_norm), layer.gate_and_up).chunk(2, 1)
    return x + linear(silu(gate) * up, layer.down)


@torch.compile(fullgraph=True, dynamic=False)
def _choose(norm: Tensor, head: Tensor, x: Tensor) -> Tensor:
    return linear(rms_norm(x, [WIDTH], norm), head).argmax(1)


class Decoder:
    def __init__(self) -> None:
        self._embedding, self._head = normal(VOCABULARY, WIDTH), _matrix(VOCABULARY, WIDTH)
        self._norm = _gain()
        self._layers = [
            _Layer(
                _gain(),
                _matrix((GQA.q + 2 * GQA.kv) * GQA.dim, WIDTH),
                _matrix(WIDTH, WIDTH),
                _gain(),
                _matrix(2 * HIDDEN, WIDTH),
                _matrix(WIDTH, HIDDEN),
            )
            for _ in range(LAYERS)
        ]

    def next_tokens(
        self, tokens: Tensor, positions: Tensor, attend: Attend, rows: slice = slice(None)
    ) -> Tensor:
        """Greedily, after these rows of the tokens."""
        x, cos, sin = _embed(self._embedding, tokens, positions)
        for number, layer in enumerate(self._layers):
            attended = attend(number, *_before_attention(layer, x, cos, sin))
            x = _after_attention(layer, x, attended.reshape(-1, WIDTH).contiguous())
        return _choose(self._norm, self._head, x[rows])
