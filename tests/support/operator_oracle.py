"""The sparse operators as dense formulas. They follow docs/operators.md, and take float64 tensors,
so that autograd gives their gradients."""

import itertools
import math

import numpy as np
import torch
from torch.nn.functional import one_hot


def membership(groups, clusters):
    """[..., queries, clusters]"""
    return (groups[..., None] == torch.arange(clusters)).double()


def sparse_dot_product(q, k, topk):
    return (q @ k.mT).gather(-1, topk)


def clustered_sparse_dot_product(q, k, topk, groups):
    members = membership(groups, topk.shape[-2])
    return sparse_dot_product(q, k, (members @ topk.double()).long()) * members.sum(-1)[..., None]


def sparse_weighted_average(weights, v, topk):
    return weights.new_zeros(*topk.shape[:-1], v.shape[-2]).scatter_add(-1, topk, weights) @ v


def aggregate(x, groups, factors):
    return factors[..., None] * (membership(groups, factors.shape[-1]).mT @ x)


def broadcast(y, groups, factors):
    return membership(groups, factors.shape[-1]) @ (factors[..., None] * y)


def softmax(x, causal=False, log=False, mask=None):
    x = x if mask is None else x + mask
    hidden = x == -math.inf
    if causal:
        hidden = hidden | torch.ones(x.shape[-2:], dtype=bool).triu(1)
    logs = x.masked_fill(hidden, -1e300).log_softmax(-1)
    return logs.masked_fill(hidden, -math.inf) if log else logs.exp().masked_fill(hidden, 0)


def sparse_attention(q, k, v, offsets, columns, key_padding_mask=None, attn_mask=None):
    """The output, the scores and the probabilities."""
    entries = torch.arange(columns.shape[-1])
    owners = (offsets[..., :-1, None] <= entries) & (entries < offsets[..., 1:, None])
    keys = one_hot(columns.where(owners.any(2), 0).long(), k.shape[2]).double()
    products = q @ (keys @ k).mT  # [batch, heads, queries, entries]
    kept = torch.ones(len(q), 1, q.shape[2], k.shape[2], dtype=bool)
    if key_padding_mask is not None:
        kept = kept & (key_padding_mask != 0)[:, None, None]
    if attn_mask is not None:
        kept = kept & (attn_mask != 0)
    seen = owners & (kept.double() @ keys.mT > 0)
    weights = softmax((products / math.sqrt(q.shape[3])).masked_fill(~seen, -math.inf))
    return weights @ (keys @ v), (products * owners).sum(2), weights.sum(2)


def block_matrix(values, positions, shape):
    _, height, width = values.shape
    grid = values.new_zeros(shape[0] // height, shape[1] // width, height, width)
    return grid.index_put(tuple(positions.long().T), values).transpose(1, 2).reshape(shape)


def _normals(seed):
    def uniforms():
        for step in itertools.count(1):
            z = (seed + step * 0x9E3779B97F4A7C15) % 2**64
            z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
            yield (((z ^ z >> 31) >> 11) + 1) / 2**53

    stream = uniforms()
    for u, v in zip(stream, stream, strict=True):
        yield math.sqrt(-2 * math.log(u)) * math.cos(2 * math.pi * v)


def cluster(q, clusters, iterations, bits, seed):
    """The groups of one matrix of queries, in NumPy."""
    planes = np.fromiter(_normals(seed), float, bits * q.shape[1]).reshape(bits, -1)
    hashes = q @ planes.T > 0
    centroids = hashes[np.arange(clusters) * len(q) // clusters]
    for _ in range(iterations + 1):
        groups = (hashes[:, None] != centroids).sum(2).argmin(1)
        for group in np.unique(groups):
            centroids[group] = hashes[groups == group].mean(0) > 0.5
    return groups
