"""Top-k and block means, on the caller's own tensors."""

import numpy as np
import pytest

import oracle
from harness import TOLERANCE, assert_close

TRANSPORTS = ["lane"]

TOLERANCES = TOLERANCE | {"float64": 1e-13}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES)


def normal(dtype, *shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def check_top_k(client, scores, offsets, k):
    counts = np.broadcast_to(k, len(offsets) - 1)
    expected = [
        a + oracle.top_k(scores[a:b], n)
        for a, b, n in zip(offsets, offsets[1:], counts, strict=False)
    ]
    for order, arrange in [(True, np.asarray), (False, np.sort)]:
        values, indices, starts = client.ops.top_k(scores, offsets, k, sorted=order)
        assert np.array_equal(starts, np.cumsum([0, *map(len, expected)]))
        assert np.array_equal(indices, np.concatenate([arrange(x) for x in expected]))
        assert values.tobytes() == scores[indices].tobytes()


@each_dtype
def test_top_k_of_segments_of_every_length(client, dtype):
    offsets = np.cumsum([3, 1, 0, 25, 1_000_000, 0, 128, 127, 129, 8192, 8193])
    check_top_k(client, normal(dtype, offsets[-1] + 2), offsets, 128)


def test_top_k_of_enough_scores_for_the_longest_slices(client):
    offsets = np.cumsum([5, 32_769, 3, 4_300_001, 32_768, 70_000])
    check_top_k(client, normal("float32", offsets[-1]), offsets, [2048, 2, 3000, 1, 40_000])


@pytest.mark.sanitize
@each_dtype
def test_top_k_orders_special_values(client, dtype):
    special = [np.nan, -0.0, 0.0, -np.inf, np.inf, -1.5, -2.5, -np.nan, 0.0, -0.0, 2**-24, np.inf]
    scores = np.array(special * 13, dtype)
    check_top_k(client, scores, np.arange(14) * 12, np.arange(13))


@each_dtype
def test_top_k_ties_go_to_the_lower_index(client, dtype):
    crowded = 1 + np.random.default_rng(0).integers(0, 40, 60_000) * 2.0**-23
    scores = np.concatenate([np.full(50_000, 0.25), crowded, np.full(9000, np.nan)]).astype(dtype)
    check_top_k(client, scores, [0, 50_000, 110_000, 119_000], [20_000, 2048, 8500])


def test_top_k_of_nothing(client):
    result = client.ops.top_k(np.zeros(0, np.float32), [0], 5)
    assert (result.values.shape, result.offsets.tolist()) == ((0,), [0])


@pytest.mark.sanitize
@each_dtype
def test_block_means(client, dtype):
    keys, table = normal(dtype, 9, 20, 3, 100), np.array([[8, 0, 3], [3, 3, 1]], np.uint8)
    means = client.ops.block_means(keys, table)
    assert means.dtype == keys.dtype
    assert_close(means, oracle.wide(keys)[table].mean(2), TOLERANCES[dtype])
