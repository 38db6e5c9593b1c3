"""What Winnow must compute, in plain float64. It follows docs/selection.md, not the back ends.

Functions take one query token: q is [q_heads, dim], and k and v are [tokens, kv_heads, dim].
"""

import functools
import itertools
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

GROUP = 64


def wide(array):
    return np.asarray(array).astype(np.float64)


def fp8(x):
    """What FP8 storage makes of each row of x."""
    largest = np.abs(wide(x)).max(-1, keepdims=True)
    scale = 2.0 ** np.maximum(np.frexp(largest)[1] - 8, -126)
    limit = 1.875 * 2.0 ** (ml_dtypes.finfo(x.dtype).maxexp - 1)
    codes = (wide(x).clip(-limit, limit) / scale).astype(ml_dtypes.float8_e4m3fn)
    return (wide(codes) * scale).astype(x.dtype)


def log_sum_exp(x, axis):
    return np.logaddexp.reduce(x, axis=axis, initial=-np.inf)


@dataclass
class Logits:
    scale: float
    soft_cap: float | None = None

    def __call__(self, products):
        logits = self.scale * products
        return self.soft_cap * np.tanh(logits / self.soft_cap) if self.soft_cap else logits


def attention(q, k, v, tokens, logits, sink_logits=None, weights=None):
    """Output and log-sum-exp, over `tokens[kv_head]` with any `weights[kv_head]`."""
    heads_per_kv = len(q) // k.shape[1]
    output, lse = np.zeros((len(q), v.shape[2])), np.zeros(len(q))
    for kv_head, chosen in enumerate(tokens):
        heads = slice(kv_head * heads_per_kv, (kv_head + 1) * heads_per_kv)
        x = logits(wide(q[heads]) @ wide(k[chosen, kv_head]).T)
        if weights is not None:
            x += np.log(wide(weights[kv_head]))
        lse[heads] = log_sum_exp(x, 1)
        if sink_logits is not None:
            lse[heads] = np.logaddexp(lse[heads], wide(sink_logits[heads]))
        output[heads] = np.exp(x - lse[heads, None]) @ wide(v[chosen, kv_head])
    return output, lse


def top_k(scores, k):
    """Indices, best first. A stable sort puts NaN last, and keeps ties in order."""
    return np.argsort(-wide(scores), kind="stable")[:k]


@dataclass
class Plan:
    """Which blocks one query token may read, must read, and how many it reads in all."""

    view: range
    budget: int
    sinks: int
    recent: int
    blocks: range
    always: list[int]
    count: int

    @staticmethod
    def of(context, window, block, selection):
        view = range(max(0, context - window) if window else 0, context)
        blocks = range(view.start // block, math.ceil(context / block))
        sinks = 16 if selection.sinks is None else selection.sinks
        recent = max(1, 64 if selection.recent is None else selection.recent)
        always = [b for b in blocks if b * block < sinks or (b + 1) * block > context - recent]
        budget = selection.budget or 2048
        if selection.ratio:
            least = math.ceil(sinks / block) * block + recent + 2 * block - 1
            budget = max(least, int(selection.ratio * len(view)))
        if selection.dense or len(view) <= budget:
            return Plan(view, len(view), sinks, recent, blocks, always, len(blocks))
        last = context - blocks[-1] * block
        return Plan(view, budget, sinks, recent, blocks, always, 1 + (budget - last) // block)


def scramble(x):
    x = (np.asarray(x, np.uint64) + 0x57494E4E) % 2**32
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


@functools.cache
def rotation(dim):
    """The matrix R."""
    hadamard = np.ones((1, 1))
    while 2 * len(hadamard) <= dim:
        hadamard = np.kron(hadamard, [[1, 1], [1, -1]]) / math.sqrt(2)
    width = len(hadamard)
    matrix = np.eye(dim)
    for number, first in enumerate([0, dim - width]):
        signs = 1 - 2.0 * (scramble(1024 * number + np.arange(width)) & 1)
        matrix[first : first + width] = (hadamard * signs) @ matrix[first : first + width]
    return matrix


def units(k, size):
    """The complete units of keys: [units, size, kv_heads, dim]."""
    return wide(k[: len(k) // size * size]).reshape(-1, size, *k.shape[1:])


def residuals(k, means, scales=1):
    """R(a ∘ (k - m)), and the magnitudes that go with its signs."""
    r = (scales * (units(k, GROUP) - wide(means)[:, None])) @ rotation(k.shape[2]).T
    r = r.reshape(-1, *k.shape[1:])
    norm = np.abs(r).sum(-1)
    return r, np.divide((r**2).sum(-1), norm, out=np.zeros_like(norm), where=norm > 0)


@dataclass
class Query:
    """A query as the representations meet it. Its arrays are [kv_heads, heads_per_kv, dim]."""

    q: np.ndarray
    scaled: np.ndarray  # q / a
    rounded: np.ndarray  # R(q / a), in whole steps.
    logits: Logits

    @staticmethod
    def roundings(q, scales, logits):
        """The query, and then what else float32 may make of it, with the fewest changes first.

        About one head in 100 has a channel so near half a step that it may round either way.
        """
        q = wide(q).reshape(len(scales), -1, q.shape[1])
        scaled = q / wide(scales)[:, None]
        rotated = scaled @ rotation(q.shape[2]).T
        step = np.abs(rotated).max(2, keepdims=True) / 7
        steps = np.divide(rotated, step, out=np.zeros_like(rotated), where=step > 0)
        doubtful = list(map(tuple, np.argwhere(np.abs(steps % 1 - 0.5) < 1e-5)))
        for count in range(len(doubtful) + 1):
            for others in itertools.combinations(doubtful, count):
                codes = np.round(steps)
                for place in others:
                    codes[place] = 2 * np.floor(steps[place]) + 1 - codes[place]
                yield Query(q, scaled, step * codes, logits)

    def exact(self, k, kv_head, tokens):
        """[heads_per_kv, tokens]: their true logits."""
        return self.logits(self.q[kv_head] @ wide(k[tokens, kv_head]).T)

    def estimated(self, stored, kv_head):
        """[heads_per_kv, tokens from `stored.start` on]: their logits by the sketches."""
        signs = 2.0 * np.unpackbits(stored.signs[:, kv_head], axis=1, bitorder="little") - 1
        rest = wide(stored.magnitudes[:, kv_head]) * (self.rounded[kv_head] @ signs.T)
        means = self.q[kv_head] @ wide(stored.means[:, kv_head]).T
        return self.logits(means.repeat(GROUP, 1) + rest)

    def noise(self, kv_head):
        """[heads_per_kv, 1]: the variance of an estimated logit, for a key of magnitude 1."""
        squares = (self.scaled[kv_head] ** 2).sum(1, keepdims=True)
        return (1 - 2 / math.pi) * self.logits.scale**2 * squares


def estimated_masses(query, stored, kv_head, block):
    """[heads_per_kv, blocks]: the log mass of each represented block."""
    q = query.q[kv_head]
    if stored.minima is not None:
        low, high = wide(stored.minima[:, kv_head]), wide(stored.maxima[:, kv_head])
        return query.logits(np.maximum(q[:, None] * low, q[:, None] * high).sum(-1))
    if stored.signs is None:
        return query.logits.scale * q @ wide(stored.means[:, kv_head]).T
    x = query.estimated(stored, kv_head)
    return log_sum_exp(x[:, : x.shape[1] // block * block].reshape(len(q), -1, block), 2)


def scores(query, k, stored, plan, block, shared):
    """[kv_heads, plan.blocks.stop], from the representations that are `stored`."""
    kv_heads = k.shape[1]
    by_mean = stored.signs is None and stored.minima is None
    others = np.setdiff1d(np.array(plan.blocks, dtype=int), plan.always)
    shares = []
    for kv_head in range(kv_heads):
        masses = estimated_masses(query, stored, kv_head, block)
        masses = masses[:, others - stored.start // block]
        if not by_mean:
            read = [
                t for b in plan.always for t in range(b * block, (b + 1) * block) if t in plan.view
            ]
            exact = query.exact(k, kv_head, read)
            masses = masses - log_sum_exp(np.hstack([masses, exact]), 1)[:, None]
        shares.append(masses)

    result = np.full((kv_heads, plan.blocks.stop), -np.inf)
    result[:, plan.always] = np.inf
    for kv_head in range(kv_heads):
        voters = np.vstack(shares) if shared else shares[kv_head]
        result[kv_head, others] = voters.mean(0) if by_mean else log_sum_exp(voters, 0)
    return result


def weights(query, stored, kv_head, block):
    """[heads_per_kv, blocks]: a represented block's log mass if skipped, and if read."""
    masses = estimated_masses(query, stored, kv_head, block)
    variance = query.noise(kv_head) * units(stored.magnitudes[:, kv_head] ** 2, block).mean(1)
    inflation = np.minimum(variance / 4, np.sqrt(variance))
    return masses - inflation, masses - 2 * inflation
