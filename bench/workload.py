"""Random keys and values, and what attention over them must give."""

import math
from dataclasses import dataclass

import torch

K = 1024
BLOCK = 16
BUDGET = 2048  # Of the default selection.
DRAFTS = 8  # In a round of verified decoding.
TOLERANCE = 1e-2
# Each sequence has this many tokens beyond its context, for steps to append.
SPARE_TOKENS = 768
MOST_LAYERS = 32

# The tokens that a query read and their weights, both [kv_heads, n]. A negative token is padding.
Read = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Heads:
    """With a value_dim below dim, the value is the start of the key."""

    q: int = 32
    kv: int = 8
    dim: int = 128
    value_dim: int = 128

    @property
    def latent(self) -> bool:
        return self.value_dim < self.dim

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.dim)

    @property
    def token_bytes(self) -> int:
        return 2 * self.kv * (self.dim if self.latent else self.dim + self.value_dim)

    @property
    def sketch_bytes(self) -> float:
        """Per token: signs, a magnitude, and its part of a group's mean and two steps."""
        return self.kv * (self.dim / 8 + 1 + (self.dim + 8) / 64)


GQA = Heads()


def describe_shape(batch: int, context: int) -> str:
    return f"{batch} × {context // K**2}M" if context >= K**2 else f"{batch} × {context // K}K"


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def check(name: str, output: torch.Tensor, expected: torch.Tensor) -> None:
    error = float((output.float() - expected).norm() / expected.norm())
    if not error <= TOLERANCE:
        raise SystemExit(f"{name} is wrong: its relative error is {error}")


def attention_over(
    k: torch.Tensor, v: torch.Tensor, q: torch.Tensor, scale: float, read: Read | None
) -> torch.Tensor:
    """In float32, for one token [heads, dim] over all keys, or over those that it read."""
    k, v = (x.transpose(0, 1).float() for x in (k, v))
    logits = q.float().unflatten(0, (len(k), -1)) @ k.mT * scale
    if read is not None:
        tokens, own = read
        seen = (tokens >= 0) & (tokens < k.shape[1])
        weights = k.new_zeros(k.shape[:2]).scatter_add_(1, (tokens * seen).long(), own * seen)
        chosen = weights[:, None] > 0
        share = chosen.float().mean()
        if not chosen.all() and (logits.softmax(-1) * chosen).sum(-1).mean() <= share:
            raise SystemExit("The selection is wrong: it keeps no more mass than chance would")
        logits += weights[:, None].log()
    return torch.matmul(logits.softmax(-1), v).flatten(0, 1)


def read_in(blocks: torch.Tensor) -> Read:
    tokens = (blocks[..., None] * BLOCK + torch.arange(BLOCK, device="cuda")).flatten(-2)
    return tokens, torch.ones_like(tokens, dtype=torch.float32)


class Workload:
    """One layer of a batch.

    Attributes:
        keys, values: [tokens, kv_heads, dim], one sequence after another.
        k, v: The same, split by sequence.
        layers: How many copies of them are timed in a row, as a model's layers would run.
    """

    def __init__(self, contexts: list[int], heads: Heads = GQA) -> None:
        self.contexts, self.heads = contexts, heads
        sizes = [context + SPARE_TOKENS for context in contexts]
        self.keys = normal(sum(sizes), heads.kv, heads.dim)
        self.values = (
            self.keys[..., : heads.value_dim] if heads.latent else normal(*self.keys.shape)
        )
        self.k, self.v = self.keys.split(sizes), self.values.split(sizes)
        self.layers = min(max(2, 2**34 // (sum(contexts) * heads.token_bytes)), MOST_LAYERS)

    def q(self, tokens: int = 1) -> torch.Tensor:
        return normal(len(self.contexts), tokens, self.heads.q, self.heads.dim)

    def round_to_fp8(self) -> None:
        """Makes every number one that FP8 storage keeps exactly."""
        for x in self.k + self.v:
            x.copy_(x.to(torch.float8_e4m3fn))

    def attention(
        self, i: int, end: int, q: torch.Tensor, read: Read | None = None
    ) -> torch.Tensor:
        """For one token of sequence i."""
        return attention_over(self.k[i][:end], self.v[i][:end], q, self.heads.scale, read)
