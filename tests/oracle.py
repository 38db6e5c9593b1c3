"""What Winnow must compute, in plain float64. It follows docs/selection.md, not the back ends.

Functions take one query token: q is [q_heads, dim], and k and v are [tokens, kv_heads, dim].
"""

import functools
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


def attention(q, k, v, tokens, logits, sink_logits=None):
    """Output and log-sum-exp, over `tokens[kv_head]`."""
    group = len(q) // k.shape[1]
    output, lse = np.zeros((len(q), v.shape[2])), np.zeros(len(q))
    for kv_head, chosen in enumerate(tokens):
        heads = slice(kv_head * group, (kv_head + 1) * group)
        x = logits(wide(q[heads]) @ wide(k[chosen, kv_head]).T)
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
            return Plan(view, blocks, always, len(blocks))
        last = context - blocks[-1] * block
        return Plan(view, blocks, always, 1 + (budget - last) // block)


@functools.cache
def rotation(dim):
    """The matrix R."""

    def flips(number):
        x = 0x57494E4E + number
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return (x ^ x >> 16) & 1

    hadamard = np.ones((1, 1))
    while 2 * len(hadamard) <= dim:
        hadamard = np.kron(hadamard, [[1, 1], [1, -1]]) / math.sqrt(2)
    width = len(hadamard)
    matrix = np.eye(dim)
    for number, first in enumerate([0, dim - width]):
        signs = [1 - 2 * flips(1024 * number + i) for i in range(width)]
        matrix[first : first + width] = (hadamard * signs) @ matrix[first : first + width]
    return matrix


def units(k, size):
    """The complete units of keys: [units, size, kv_heads, dim]."""
    return wide(k[: len(k) // size * size]).reshape(-1, size, *k.shape[1:])


def residuals(k, means):
    """R(k - m), and the magnitudes that go with its signs."""
    r = (units(k, GROUP) - wide(means)[:, None]) @ rotation(k.shape[2]).T
    r = r.reshape(-1, *k.shape[1:])
    norm = np.abs(r).sum(-1)
    return r, np.divide((r**2).sum(-1), norm, out=np.zeros_like(norm), where=norm > 0)


def in_steps(q):
    """Each head's step, and Rq in those steps before it is rounded."""
    rotated = wide(q) @ rotation(q.shape[1]).T
    step = np.abs(rotated).max(1, keepdims=True) / 7
    return step, np.divide(rotated, step, out=np.zeros_like(rotated), where=step > 0)


def rounds_either_way(q):
    """Whether Rq comes so near half a step that float32 may cross it, as 1 query in 100 does."""
    return (np.abs(in_steps(q)[1] % 1 - 0.5) < 1e-5).any()


def rounding_slack(q, stored, logits):
    """The most that a score can move if Rq's doubtful codes round the other way."""
    if stored.signs is None:
        return 0
    step, steps = in_steps(q)
    doubtful = (np.abs(steps % 1 - 0.5) < 1e-5).sum(1)
    # A block's mass can move one way, and the total that it is divided by the other.
    return 2 * logits.scale * (step[:, 0] * doubtful).max() * stored.magnitudes.max()


def estimated_masses(q, stored, kv_head, block, logits):
    """[heads, blocks]: the log mass of each represented block, for the heads of one group."""
    if stored.minima is not None:
        low, high = wide(stored.minima[:, kv_head]), wide(stored.maxima[:, kv_head])
        return logits(np.maximum(q[:, None] * low, q[:, None] * high).sum(-1))
    products = q @ wide(stored.means[:, kv_head]).T
    if stored.signs is None:
        return logits.scale * products
    step, steps = in_steps(q)
    rounded = step * np.round(steps)
    signs = 2.0 * np.unpackbits(stored.signs[:, kv_head], axis=1, bitorder="little") - 1
    x = logits(
        products.repeat(GROUP, 1) + wide(stored.magnitudes[:, kv_head]) * (rounded @ signs.T)
    )
    return log_sum_exp(x[:, : x.shape[1] // block * block].reshape(len(q), -1, block), 2)


def scores(q, k, stored, plan, block, logits, shared):
    """[kv_heads, plan.blocks.stop], from the representations that are `stored`."""
    kv_heads = k.shape[1]
    by_mean = stored.signs is None and stored.minima is None
    others = np.setdiff1d(np.array(plan.blocks, dtype=int), plan.always)
    shares = []
    for kv_head, heads in enumerate(wide(q).reshape(kv_heads, -1, q.shape[1])):
        masses = estimated_masses(heads, stored, kv_head, block, logits)
        masses = masses[:, others - stored.start // block]
        if not by_mean:
            read = [
                t for b in plan.always for t in range(b * block, (b + 1) * block) if t in plan.view
            ]
            exact = logits(heads @ wide(k[read, kv_head]).T)
            masses = masses - log_sum_exp(np.hstack([masses, exact]), 1)[:, None]
        shares.append(masses)

    result = np.full((kv_heads, plan.blocks.stop), -np.inf)
    result[:, plan.always] = np.inf
    for kv_head in range(kv_heads):
        voters = np.vstack(shares) if shared else shares[kv_head]
        result[kv_head, others] = voters.mean(0) if by_mean else log_sum_exp(voters, 0)
    return result


def weights(q, stored, kv_head, block, logits):
    """[heads, blocks]: the log mass that a represented block counts for if skipped, and if read."""
    masses = estimated_masses(wide(q), stored, kv_head, block, logits)
    squares = units(stored.magnitudes[:, kv_head] ** 2, block).mean(1)
    variance = (1 - 2 / math.pi) * logits.scale**2 * (wide(q) ** 2).sum(1, keepdims=True) * squares
    inflation = np.minimum(variance / 4, np.sqrt(variance))
    return masses - inflation, masses - 2 * inflation
