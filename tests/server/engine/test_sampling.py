"""Sampled selection. test_attention.py holds it against the oracle in every shape."""

import itertools

import numpy as np
import pytest

import oracle
import sampling_oracle
from harness import DTYPES
from winnow import DENSE, InvalidArgumentError, Selection

TRANSPORTS = ["grpc"]

SAMPLED = Selection(budget=400, method="sample")


def test_lots_are_uniform_and_independent():
    positions = np.arange(2**16)
    rows = [sampling_oracle.lots(*place, positions) for place in [(0, 0), (0, 1), (1, 0)]]
    rows += [sampling_oracle.lots(0, 0, positions + shift) for shift in (1, 64, 1024)]
    assert np.abs(np.sort(rows, 1) - (positions + 0.5) / 2**16).max() < 0.01
    assert np.abs(np.corrcoef(rows) - np.eye(6)).max() < 0.02


@pytest.mark.parametrize("sigma", [0, 0.3, 3])
def test_the_chance_of_a_draw_is_the_mean_over_the_noise(sigma):
    leads, noise = np.linspace(-6, 3, 10), np.linspace(-9, 9, 20001)
    density = np.exp(-(noise**2) / 2)
    mean = np.exp(np.minimum(0, leads[:, None] + sigma * noise)) @ density / density.sum()
    np.testing.assert_allclose(np.exp(sampling_oracle.log_chance(leads, sigma)), mean, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_kind_of_draw(make_rig, dtype):
    rig = make_rig(dtype=dtype, heads_per_kv=3, head_dim=80, method="sample")
    lengths = [9000, 2048, 1025, 3000, 200, 1000, 5000]
    selection = [
        None,
        None,
        Selection(budget=777, sinks=0, recent=100),
        Selection(ratio=0.3, sinks=128, recent=256),
        Selection(ratio=0.01),
        Selection(budget=111),
        Selection(budget=1500, sinks=700, recent=600),
    ]
    rig.step([rig.sequence(n) for n in lengths], [1, 3, 3, 4, 1, 70, 1], selection=selection)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "spec",
    [
        {"heads_per_kv": 4, "head_dim": 128},
        {"heads_per_kv": 8, "head_dim": 128, "fp8": True},
        {"heads_per_kv": 1, "head_dim": 24, "value_dim": 72},
        {"heads_per_kv": 7, "head_dim": 96, "value_dim": 64, "value_in_key": True},
        {"heads_per_kv": 5, "head_dim": 48, "window": 1000, "fp8": True},
    ],
    ids=str,
)
def test_decoding(make_rig, dtype, spec):
    """A GPU takes such steps in one kernel. The run of 70 draws from a group that a step ended."""
    rig = make_rig(dtype=dtype, method="sample", **spec)
    options = {"selection": Selection(600), "scale": 0.1}
    sequences = [rig.sequence(n) for n in (5055, 0, 63, 599, 640, 1279)]
    rig.step(sequences[:1], **options)
    rig.step(sequences[:1], [70], **options)
    rig.step(sequences, soft_cap=3, sink_logits=np.ones(rig.q_heads, np.float32), **options)
    rig.step(sequences, [4, 1, 2, 1, 3, 2], **options)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("heads_per_kv", "head_dim", "soft_cap"),
    [(16, 576, None), (19, 264, 2), (40, 576, 4), (128, 576, None), (130, 320, None)],
)
def test_many_heads_that_share_long_keys(make_rig, heads_per_kv, head_dim, soft_cap):
    spec = {"kv_heads": 1, "head_dim": head_dim, "value_dim": 256, "value_in_key": True}
    rig = make_rig(dtype="bfloat16", heads_per_kv=heads_per_kv, method="sample", **spec)
    sequences = [rig.sequence(7000), rig.sequence(340)]
    rig.step(sequences, selection=Selection(330), scale=0.03, soft_cap=soft_cap)


def test_keys_that_keep_getting_heavier(make_rig):
    """Each then beats all that its stripe has kept."""
    rig = make_rig(dtype="bfloat16", kv_heads=1, heads_per_kv=1, head_dim=16, method="sample")
    sequence, (k, v), q = rig.sequence(), rig.kv(40_000), rig.q(1)
    q[0, 0], k[:, 0, 0] = np.eye(16)[0], np.linspace(-200, 0, len(k))
    rig.append(sequence, k, v)
    rig.attend([sequence], q, selection=Selection(200))


def test_a_run_across_the_budget_and_a_change_in_the_number_of_stripes(make_rig):
    rig = make_rig(dtype="float16", method="sample")
    selection = [Selection(budget=512), Selection(ratio=0.5)]
    rig.step([rig.sequence(500), rig.sequence(668)], [30, 12], selection=selection)


@pytest.mark.sanitize
@pytest.mark.parametrize("heads_per_kv", [1, 13])
def test_long_stripes(make_rig, heads_per_kv):
    rig = make_rig(
        dtype="bfloat16", kv_heads=1, head_dim=8, heads_per_kv=heads_per_kv, method="sample"
    )
    selection = [Selection(budget=200), None]
    rig.step([rig.sequence(n) for n in (50_001, 90_000)], selection=selection)


@pytest.mark.sanitize
def test_a_run_draws_from_the_group_that_it_completes(make_rig):
    rig = make_rig(method="sample")
    parent = rig.sequence(1279)
    rig.step([rig.fork(parent), parent], [1, 16], selection=SAMPLED)


@pytest.mark.parametrize("loudness", [0, 12])
def test_logits_that_are_all_equal_or_far_apart(make_rig, loudness):
    rig = make_rig(heads_per_kv=3, method="sample")
    rig.attend([rig.sequence(2500)], loudness * rig.q(1), selection=SAMPLED)


def test_the_weights_are_sound(make_rig):
    """With logits of deviation 1, exp(lse) is right on average over the layers' lots."""
    layers = 64
    rig = make_rig(layers=layers, heads_per_kv=4, dtype="bfloat16")
    (k, v), q, masses = rig.kv(4096), rig.normal(1, 8, 64), []
    for layer in range(layers):
        with rig.cache.create_sequence() as sequence:
            rig.cache.append([sequence], layer, k, v, lengths=[len(k)])
            masses.append(np.exp(rig.cache.attend([sequence], layer, q, selection=SAMPLED).lse))
    _, lse = oracle.attention(q[0], k, v, [range(len(k))] * 2, oracle.Logits(1 / 8))
    assert len(np.unique(masses, axis=0)) == layers
    np.testing.assert_allclose(np.mean(masses, 0)[0], np.exp(lse), rtol=0.05)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_query_head_gets_its_best_key(make_rig, dtype):
    rig = make_rig(dtype=dtype, kv_heads=1, heads_per_kv=4, head_dim=128, method="sample")
    sequence, (k, v) = rig.sequence(), rig.kv(4096)
    q = np.zeros((1, 4, 128), dtype)
    wanted = [325, 1237, 2085, 3205]
    for head, (position, loudness) in enumerate(zip(wanted, [4, 12, 60, 400], strict=True)):
        q[0, head, head] = loudness
        k[position, 0, head] = 24
    rig.append(sequence, k, v)
    result = rig.cache.attend([sequence], 0, q, **rig.listing({"selection": Selection(192)}))
    assert set(wanted) <= set(result.tokens[0, 0])


def test_a_needle_that_is_surveyed_keeps_its_share_among_many_heads(make_rig):
    rig = make_rig(dtype="bfloat16", kv_heads=1, heads_per_kv=64, method="sample")
    sequence, (k, v), q = rig.sequence(), rig.kv(8192), rig.q(1)
    q[0, 16:] /= 8
    # Each is in the first group of a stripe of its own.
    wanted = 64 * np.arange(16) + 40
    k[wanted, 0] = q[0, :16]
    rig.append(sequence, k, v)
    result = rig.cache.attend([sequence], 0, q, **rig.listing({}))
    weights = dict(zip(result.tokens[0, 0], result.weights[0, 0], strict=True))
    np.testing.assert_allclose([weights.get(position, 0) for position in wanted], 1, atol=0.25)


def test_a_token_draws_as_if_it_were_stepped_alone(make_rig):
    rig = make_rig(dtype="bfloat16", method="sample")
    at_once, in_pieces, crowd = rig.sequence(6200), rig.sequence(), [rig.sequence(900)]
    crowd += [rig.fork(crowd[0]) for _ in range(40)]
    k, v = rig.held[at_once]
    for start, stop in itertools.pairwise([0, 1, 63, 65, 1024, 6195]):
        rig.append(in_pieces, k[start:stop], v[start:stop])
    q, options = rig.q(50), rig.listing({"selection": SAMPLED})
    alone = rig.cache.attend([at_once], 0, q[4:5], **options)

    later_k, later_v = rig.kv(45)
    later_k[:4], later_v[:4] = np.nan, np.nan
    new = np.concatenate([k[6195:], later_k]), np.concatenate([v[6195:], later_v])
    together = rig.cache.step([in_pieces, *crowd], 0, q, *new, lengths=[9] + [1] * 41, **options)
    assert np.array_equal(together.tokens[4], alone.tokens[0])
    assert np.array_equal(together.weights[4], alone.weights[0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_poisoned_draw_leaves_its_batch_mates_alone(make_rig, dtype, poison):
    rig = make_rig(dtype=dtype, method="sample")
    before, bad, after = rig.sequence(1500), rig.sequence(), rig.sequence(30)
    k, v = rig.kv(1500)
    k[::7], v[::5] = poison, poison
    rig.append(bad, k, v)
    q, options = rig.q(3), rig.listing({"selection": SAMPLED})
    result = rig.cache.attend([before, bad, after], 0, q, **options)
    for read in result.tokens[1]:
        assert len({t for t in read if 0 <= t < 1500}) == (read >= 0).sum() == 80 + 3 * 106
    for row, sequence in [(0, before), (2, after)]:
        plan = oracle.Plan.of(len(rig.held[sequence][0]), None, 16, SAMPLED)
        rig.check_sampled(result, row, sequence, q, plan, SAMPLED, {})


def test_bytes_read(make_rig):
    rig = make_rig(kv_heads=1, method="sample")
    for length in (401, 430, 500, 3000):
        result = rig.attend([rig.sequence(length)], rig.q(1), selection=SAMPLED)
        sketch_bytes = int((length - 80) * (8 + 1 + 1 + 1 / 8))
        assert result.bytes_read == (result.tokens >= 0).sum() * 512 + sketch_bytes
        assert result.dense_bytes == length * 512


def test_both_methods_share_a_launch(make_rig):
    rig = make_rig(dtype="float16")
    sequences, q = [rig.sequence(n) for n in (2500, 1700, 900)], rig.q(3)
    selections = [SAMPLED, Selection(budget=400, method="blocks"), DENSE]
    together = rig.cache.attend(sequences, 0, q, selection=selections, return_mass=True)
    for row, (sequence, selection) in enumerate(zip(sequences, selections, strict=True)):
        alone = rig.cache.attend([sequence], 0, q[[row]], selection=selection, return_mass=True)
        np.testing.assert_allclose(together.lse[row], alone.lse[0], rtol=1e-5)
        np.testing.assert_allclose(together.mass[row], alone.mass[0], atol=1e-5)


def test_priorities_of_contexts_within_the_budget(make_rig):
    rig = make_rig()
    sequences = [rig.sequence(), rig.sequence(3), rig.sequence(400), rig.sequence(401)]
    scores, counts = rig.cache.score(sequences, 0, rig.q(4), selection=SAMPLED)
    assert counts.tolist() == [0, 0, 0, 106]
    assert np.isposinf(scores).sum(2).tolist() == [[0, 0], [3, 3], [400, 400], [80, 80]]
    assert np.isfinite(scores).sum(2).tolist() == [[0, 0]] * 3 + [[321, 321]]
    assert np.isposinf(rig.cache.score(sequences[1:2], 0, rig.q(1), selection=SAMPLED)[0]).all()


def test_sampling_is_the_default_unless_the_call_needs_blocks(make_rig):
    rig = make_rig()
    sequence, q = rig.sequence(1000), rig.q(1)

    def output(selection, **options):
        return rig.cache.attend([sequence], 0, q, selection=selection, **options).output

    sampled, blocks = output(SAMPLED), output(Selection(400, method="blocks"))
    assert not np.array_equal(sampled, blocks)
    for options in ({}, {"return_tokens": True}, {"return_mass": True}):
        assert np.array_equal(output(Selection(400), **options), sampled)
    assert np.array_equal(output(Selection(400), return_blocks=True), blocks)
    assert rig.cache.score([sequence], 0, q, selection=Selection(400))[0].shape == (1, 2, 63)


NAMED = np.zeros((1, 2, 1), int)


@pytest.mark.parametrize(
    ("representation", "options", "message"),
    [
        ("mean", {"selection": SAMPLED}, "representation other than sketch needs blocks"),
        ("mean", {"return_tokens": True}, "method is blocks, and return_tokens needs sample"),
        ("sketch", {"selection": Selection(shared=True, method="sample")}, "shared needs blocks"),
        ("sketch", {"selection": Selection(mass=0.9, method="sample")}, "mass needs blocks"),
        ("sketch", {"selection": Selection(dense=True, method="sample")}, "takes no .* method"),
        ("sketch", {"selection": Selection(method="best")}, "must be one of sample, blocks"),
        ("sketch", {"selection": SAMPLED, "return_blocks": True}, "return_blocks needs blocks"),
        ("sketch", {"return_blocks": True, "return_tokens": True}, "cannot be combined"),
        ("sketch", {"return_tokens": True, "tokens": NAMED}, "cannot be combined with tokens"),
    ],
)
def test_what_cannot_be_sampled(make_rig, representation, options, message):
    rig = make_rig(representation=representation)
    with pytest.raises(InvalidArgumentError, match=message):
        rig.cache.attend([rig.sequence(10)], 0, rig.q(1), **options)
