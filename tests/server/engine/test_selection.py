"""Representations, scores and budgets."""

import dataclasses
import itertools

import numpy as np
import pytest

import oracle
from harness import DTYPES, REPRESENTATIONS, TOLERANCE, assert_close
from winnow import InvalidArgumentError, Selection

TRANSPORTS = ["grpc"]

SPARSE = Selection(budget=400)


def assert_same_representations(a, b):
    for x, y in zip(*(dataclasses.astuple(s.representations()) for s in (a, b)), strict=True):
        assert np.array_equal(x, y)


@pytest.mark.parametrize("dim", [8, 64, 80, 576])
def test_the_rotation_is_orthogonal(dim):
    matrix = oracle.rotation(dim)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(dim), atol=1e-12)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [8, 80, 128, 576])
@pytest.mark.parametrize("scaled", [False, True], ids=["plain", "scaled"])
def test_sketches(make_rig, dtype, dim, scaled):
    scales = np.geomspace(0.1, 3, 2 * dim, dtype=np.float32).reshape(2, dim) if scaled else 1
    given = {"channel_scales": scales[None]} if scaled else {}
    rig = make_rig(dtype=dtype, head_dim=dim, value_dim=8, **given)
    sequence, (k, v) = rig.sequence(), rig.kv(1200)
    k[64:128] = 0
    rig.append(sequence, k, v)
    stored = sequence.representations()

    means = scales * oracle.units(k, 64).mean(1)
    errors = np.abs(scales * stored.means - means)
    assert (errors <= 0.501 * np.abs(means).max(2, keepdims=True) / 127).all()
    r, magnitudes = oracle.residuals(k, stored.means, scales)
    signs = np.unpackbits(stored.signs, axis=2, bitorder="little")
    assert np.array_equal(signs[np.abs(r) > 1e-5], (r > 0)[np.abs(r) > 1e-5])
    step = magnitudes.reshape(-1, 64, 2).max(1).repeat(64, 0) / 255
    assert (np.abs(stored.magnitudes - magnitudes) <= 0.501 * step).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block", [16, 128])
def test_means_and_bounds(make_rig, dtype, block):
    rig = make_rig(dtype=dtype, block_size=block, head_dim=328, representation="mean")
    sequence = rig.sequence(1300)
    blocks = oracle.units(rig.held[sequence][0], block)
    assert_close(sequence.representations().means, blocks.mean(1), TOLERANCE[dtype])

    other = make_rig(dtype=dtype, block_size=block, head_dim=328, representation="min_max")
    bounded = other.sequence()
    other.append(bounded, *rig.held[sequence])
    assert np.array_equal(oracle.wide(bounded.representations().minima), blocks.min(1))
    assert np.array_equal(oracle.wide(bounded.representations().maxima), blocks.max(1))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("block", [16, 32, 64, 128])
@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_each_kind_of_selection(make_rig, representation, block, dtype):
    rig = make_rig(
        representation=representation, block_size=block, dtype=dtype, heads_per_kv=3, head_dim=80
    )
    sequences = [rig.sequence(n) for n in (4000, 2047, 1025, 3000, 200)]
    selection = [
        None,
        Selection(budget=777, sinks=0, recent=100),
        Selection(budget=600, shared=True),
        Selection(ratio=0.3, sinks=128, recent=256, shared=True),
        Selection(ratio=0.01),
    ]
    rig.step(sequences, [1, 3, 2, 1, 1], selection=selection)
    rig.step(sequences[:1], selection=Selection(budget=640), soft_cap=4.0)


@pytest.mark.parametrize("representation", ["mean", "min_max"])
def test_summaries_need_no_recent_window(make_rig, representation):
    rig = make_rig(representation=representation)
    rig.step([rig.sequence(318)], [3], selection=Selection(budget=48, sinks=0, recent=0))


def test_many_sparse_queries_and_many_sequences(make_rig, method):
    rig = make_rig(method=method, head_dim=32, kv_heads=1)
    rig.step([rig.sequence(1000)], [70], selection=SPARSE)
    rig.step([rig.sequence(380 + 19 * i) for i in range(70)], selection=SPARSE)


def test_the_budget_counts_every_token(make_rig):
    rig = make_rig(kv_heads=1)
    sequence = rig.sequence(1000)
    for _ in range(18):
        result = rig.step([sequence], selection=Selection(budget=200, sinks=20, recent=70))
        length = sequence.length()
        read = [t for b in result.blocks[0, 0] for t in range(16 * b, min(16 * b + 16, length))]
        assert 200 - 16 < len(read) <= 200
        assert {*range(20), *range(length - 70, length)} <= set(read)
        candidates = (length - 70) // 16 - 2
        sketch_bytes = candidates * 16 * (8 + 1 + 1 + 1 / 8)
        assert result.bytes_read == len(read) * 512 + sketch_bytes
        assert result.dense_bytes == length * 512


def test_the_least_budget_works_at_every_length(make_rig):
    rig = make_rig()
    sequence = rig.sequence(500)
    with pytest.raises(InvalidArgumentError, match="budget is 110, and the minimum is 111"):
        rig.step([sequence], selection=Selection(budget=110))
    result = rig.step([sequence], [17], selection=Selection(budget=111))
    assert ((result.blocks >= 0).sum(2) >= 6).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_query_head_gets_its_best_block(make_rig, dtype):
    rig = make_rig(dtype=dtype, kv_heads=1, heads_per_kv=4, head_dim=128)
    sequence, (k, v) = rig.sequence(), rig.kv(4096)
    q = np.zeros((1, 4, 128), dtype)
    wanted = [20, 77, 130, 200]
    for head, (block, loudness) in enumerate(zip(wanted, [4, 12, 60, 400], strict=True)):
        q[0, head, head] = loudness
        k[16 * block + 5, 0, head] = 24
    rig.append(sequence, k, v)
    result = rig.cache.attend([sequence], 0, q, **rig.listing({"selection": Selection(192)}))
    assert set(wanted) <= set(result.blocks[0, 0])


@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_selection_does_not_depend_on_arrival_or_company(make_rig, representation):
    rig = make_rig(representation=representation, dtype="bfloat16")
    at_once, in_pieces, neighbour = rig.sequence(2200), rig.sequence(), rig.sequence(5000)
    k, v = rig.held[at_once]
    cuts = [0, 1, 15, 16, 63, 65, 1023, 1024, 1025, 2199, 2200]
    for start, stop in itertools.pairwise(cuts):
        rig.append(in_pieces, k[start:stop], v[start:stop])
        rig.append(neighbour, *rig.kv(16))
    assert_same_representations(at_once, in_pieces)

    q = rig.q(7)
    alone = rig.cache.score([at_once], 0, q[6:], selection=SPARSE).scores[0]
    company = rig.cache.score([neighbour, in_pieces], 0, q, lengths=[2, 5], selection=SPARSE)
    assert np.array_equal(company.scores[6, :, : alone.shape[1]], alone)


@pytest.mark.parametrize("representation", REPRESENTATIONS)
@pytest.mark.parametrize("length", [1500, 1024, 1023, 70, 0])
def test_truncating_and_appending_equals_a_fresh_sequence(make_rig, representation, length):
    rig = make_rig(representation=representation)
    sequence, fresh = rig.sequence(2300), rig.sequence()
    rig.truncate(sequence, length)
    rig.append(sequence, *rig.kv(800))
    rig.append(fresh, *rig.held[sequence])
    assert_same_representations(sequence, fresh)
    result = rig.attend([sequence, fresh], rig.q(1).repeat(2, 0), selection=SPARSE)
    assert np.array_equal(*result.blocks)


@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_the_stages_chained_by_hand_equal_a_step(make_rig, representation):
    rig = make_rig(representation=representation, dtype="float16")
    stepped = [rig.sequence(3000), rig.sequence(1500)]
    chained = rig.cache.fork(stepped)
    q, (k, v), batch = rig.q(3), rig.kv(3), {"lengths": [2, 1]}
    step = rig.cache.step(stepped, 0, q, k, v, selection=SPARSE, return_blocks=True, **batch)

    rig.cache.append(chained, 0, k, v, **batch)
    scores, counts = rig.cache.score(chained, 0, q, selection=SPARSE, **batch)
    width = scores.shape[2]
    best = rig.client.ops.top_k(
        scores.ravel(), np.arange(7) * width, counts.repeat(2), sorted=False
    )
    blocks = (best.indices % width).reshape(3, 2, -1)
    by_hand = rig.cache.attend(chained, 0, q, blocks=blocks, **batch)
    assert np.array_equal(blocks, step.blocks)
    assert np.array_equal(by_hand.output, step.output)
    assert np.array_equal(by_hand.lse, step.lse)


def test_the_operators_reproduce_mean_scores(make_rig):
    rig = make_rig(representation="mean", heads_per_kv=1)
    sequence, q = rig.sequence(640), rig.q(1)
    means = rig.client.ops.block_means(rig.held[sequence][0].reshape(40, 16, 2, 64), np.arange(40))
    pairs = np.broadcast_to(np.arange(1, 36), (2, 1, 35))
    products = rig.client.ops.sparse_dot_product(q.swapaxes(0, 1), means.swapaxes(0, 1), pairs)
    scores = rig.cache.score([sequence], 0, q, scale=1).scores
    np.testing.assert_allclose(scores[0, :, 1:36], products[:, 0], atol=1e-4)


def test_scores_of_short_and_empty_contexts(make_rig):
    rig = make_rig()
    scores, counts = rig.cache.score(
        [rig.sequence(), rig.sequence(3), rig.sequence(70)], 0, rig.q(3)
    )
    assert counts.tolist() == [0, 1, 5]
    assert np.isposinf(scores).sum(2).tolist() == [[0, 0], [1, 1], [5, 5]]
    assert np.isinf(scores).all()


@pytest.mark.sanitize
def test_long_rows_are_selected_in_slices(make_rig):
    rig = make_rig(dtype="bfloat16", kv_heads=1, head_dim=8, heads_per_kv=13)
    selection = [None, Selection(ratio=0.7), None]
    rig.step([rig.sequence(n) for n in (120_001, 90_000, 3000)], selection=selection)


@pytest.mark.parametrize("dim", [64, 192])
def test_scores_of_huge_logits(make_rig, dim):
    rig = make_rig(head_dim=dim, heads_per_kv=3)
    sequence, q = rig.sequence(2500), rig.q(2)
    q[1, 1:] *= 40
    scores = rig.cache.score([sequence], 0, q, lengths=[2]).scores[1]
    plan = oracle.Plan.of(2500, None, 16, Selection())
    k, stored = rig.held[sequence][0], sequence.representations()
    query = next(oracle.Query.roundings(q[1], rig.channel_scales(), oracle.Logits(dim**-0.5)))
    expected = oracle.scores(query, k, stored, plan, 16, shared=False)
    assert expected[1].min() < -110
    np.testing.assert_allclose(scores, expected, rtol=1e-3, atol=0.05)


@pytest.mark.sanitize
@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_a_forks_first_unit_is_completed_by_a_sparse_step(make_rig, representation):
    rig = make_rig(representation=representation)
    parent = rig.sequence(1279)
    rig.step([rig.fork(parent), parent], selection=Selection(budget=512))


@pytest.mark.parametrize(
    ("representation", "method"),
    [*((name, "blocks") for name in REPRESENTATIONS), ("sketch", "sample")],
)
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_key_that_is_not_finite_hides_no_needle(make_rig, representation, method, poison):
    """It is a sink, far from the needle, in its group, in its block, or recent."""
    rig = make_rig(representation=representation, heads_per_kv=1, dtype="bfloat16")
    for position in (3, 700, 2060, 2101, 3990):
        q, (k, v) = rig.q(1), rig.kv(4000)
        k[2100], v[2100] = 3 * q[0], 7
        k[position, :, 5] = poison
        sequence = rig.cache.create_sequence()
        rig.cache.append([sequence], 0, k, v, lengths=4000)
        selection = Selection(budget=400, method=method)
        for head in oracle.wide(rig.cache.attend([sequence], 0, q, selection=selection).output[0]):
            assert np.isnan(head).all() or np.allclose(head, 7, atol=0.1), position
