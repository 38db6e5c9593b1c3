"""Products over top-k patterns, and clusters."""

import math
from functools import partial

import numpy as np
import pytest
import torch

import operator_oracle as oracle
from operator_harness import check, choices, each_dtype, normal

TRANSPORTS = ["lane"]
each_dim = pytest.mark.parametrize("dim", [1, 4, 15, 32, 2048])


@pytest.mark.sanitize
@each_dtype
@each_dim
def test_products_with_more_picks_than_keys(ops, dtype, dim):
    q, k = normal(dtype, 2, 3, 13, dim), normal(dtype, 2, 3, 7, dim)
    topk = choices(0, 7, 2, 3, 13, 11)
    for name, first in [
        ("sparse_dot_product", q),
        ("sparse_weighted_average", normal(dtype, *topk.shape)),
    ]:
        own, formula = getattr(ops, name), getattr(oracle, name)
        check(partial(own, topk=topk.int()), partial(formula, topk=topk), first, k)


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize("dim", [2047, 2048])
def test_huge_rows_are_cut_into_pieces(ops, dtype, dim):
    """Each query's row is huge, and for the gradients the last key's too, but not the others'."""
    q, k = normal(dtype, 2, dim), normal(dtype, 3, dim)
    topk = choices(0, 30, 2, 20_001).clamp(max=2)
    weights = normal(dtype, *topk.shape)
    products = partial(ops.sparse_dot_product, topk=topk)
    check(products, lambda q, k: (q @ k.T).gather(1, topk), q, k)
    average = partial(ops.sparse_weighted_average, topk=topk)
    check(average, lambda w, v: w.new_zeros(2, 3).scatter_add(1, topk, w) @ v, weights, k)


def test_a_huge_group_keeps_its_factor(ops):
    x, factors = normal(torch.float32, 10_000, 2048), normal(torch.float32, 3)
    groups = torch.ones(len(x), dtype=torch.int32)
    groups[:3], groups[-2:] = 0, 2
    check(
        lambda x: ops.aggregate(x, groups, factors),
        lambda x: x.new_zeros(3, 2048).index_add(0, groups, x) * factors[:, None],
        x,
    )


def test_the_reference_shape_is_within_its_absolute_tolerance(ops):
    q, k = (normal(torch.float32, 12, 8, 1024, 32, salt=i) for i in range(2))
    topk = choices(0, 1024, 12, 8, 1024, 32)
    grad = normal(torch.float32, *topk.shape, salt=2)
    with ops.pattern(topk=topk, keys=1024) as pattern:
        results = ops.sparse_dot_product(q, k, pattern)
        gradients = ops.sparse_dot_product_backward(q, k, pattern, grad)
    for i in (0, 11):
        wide = [x[i].double().requires_grad_() for x in (q, k)]
        products = oracle.sparse_dot_product(*wide, topk[i])
        expected = products, *torch.autograd.grad(products, wide, grad[i].double())
        for one, other in zip((results, *gradients), expected, strict=True):
            assert (one[i] - other).abs().max() < 1e-4


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize(("dim", "picks"), [(15, 12), (32, 96), (64, 32)])
def test_clustered_products_give_strangers_zeros(ops, dtype, dim, picks):
    q, k = normal(dtype, 2, 3, 50, dim), normal(dtype, 2, 3, 9, dim)
    pattern = {"topk": choices(0, 9, 2, 3, 4, picks), "groups": choices(-2, 6, 2, 3, 50)}
    products, (grad_q, _) = check(
        partial(ops.clustered_sparse_dot_product, **pattern),
        partial(oracle.clustered_sparse_dot_product, **pattern),
        q,
        k,
    )
    strangers = (pattern["groups"] < 0) | (pattern["groups"] >= 4)
    assert not products[strangers].any()
    assert not grad_q[strangers].any()


def test_a_key_that_every_query_picks_sums_all_their_gradients(ops):
    topk = torch.stack([torch.zeros(3000, dtype=int), choices(0, 500, 3000)], 1)
    check(
        partial(ops.sparse_dot_product, topk=topk),
        partial(oracle.sparse_dot_product, topk=topk),
        normal(torch.float32, 3000, 8),
        normal(torch.float32, 500, 8),
    )


@pytest.mark.parametrize("empty", ["batch", "queries", "picks", "dim"])
def test_products_of_nothing(ops, empty):
    batch, queries, picks, dim = (3 * (x != empty) for x in ["batch", "queries", "picks", "dim"])
    q, k = normal(torch.float32, batch, queries, dim), normal(torch.float32, batch, 5, dim)
    topk = choices(0, 5, batch, queries, picks)
    check(
        partial(ops.sparse_dot_product, topk=topk),
        partial(oracle.sparse_dot_product, topk=topk),
        q,
        k,
    )


def test_a_weight_of_zero_hides_a_nan(ops):
    v = np.array([[np.nan] * 4, [1, 2, 3, 4]], np.float32)
    weights = np.array([[0, 2], [1, 0]], np.float32)
    output = ops.sparse_weighted_average(weights, v, [[0, 1], [0, 1]])
    np.testing.assert_array_equal(output, [2 * v[1], v[0]])


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize("dim", [1, 15, 136])
def test_aggregate_and_broadcast(ops, dtype, dim):
    groups, factors = choices(-1, 7, 2, 3, 40), normal(dtype, 2, 3, 6)
    for name, rows in [("aggregate", 40), ("broadcast", 6)]:
        own, formula = getattr(ops, name), getattr(oracle, name)
        check(
            lambda x, factors, own=own: own(x, groups, factors),
            lambda x, factors, formula=formula: formula(x, groups, factors),
            normal(dtype, 2, 3, rows, dim),
            factors,
        )


def test_an_empty_group_is_zero_whatever_its_factor(ops):
    x = torch.tensor([[1.0], [3.0], [-1.0]], requires_grad=True)
    means = ops.aggregate(x, [2, 2, 3], 1 / torch.tensor([0.0, 0, 2]))
    means.sum().backward()
    assert (means.tolist(), x.grad.tolist()) == ([[0], [0], [2]], [[0.5], [0.5], [0]])
    assert ops.aggregate(x, [0, 0, 0], torch.tensor([math.inf])).tolist() == [[math.inf]]


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize(
    ("clusters", "iterations", "bits"), [(10, 10, 32), (100, 2, 64), (3, 0, 1), (1, 1, 5)]
)
def test_clusters_are_the_oracles(ops, dtype, clusters, iterations, bits):
    q, lengths = normal(dtype, 4, 2, 200, 15), [200, 37, 1, 0]
    groups, counts = ops.cluster_queries(q, lengths, clusters, iterations, bits, seed=2**63 + 5)
    assert groups.dtype == counts.dtype == torch.int32
    for i, head in np.ndindex(4, 2):
        expected = np.full(200, clusters)
        if lengths[i] > 0:
            wide = q[i, head, : lengths[i]].double().numpy()
            expected[: lengths[i]] = oracle.cluster(wide, clusters, iterations, bits, 2**63 + 5)
        assert groups[i, head].tolist() == expected.tolist()
        assert counts[i, head].tolist() == np.bincount(expected, minlength=101)[:clusters].tolist()


def test_clustering_finds_clusters_that_are_there(ops):
    truth = torch.arange(400) // 100
    q = normal(torch.float32, 4, 32)[truth] + 0.05 * normal(torch.float32, 400, 32)
    assert ops.cluster_queries(q, None, 4).groups.tolist() == truth.tolist()
