"""Estimates of the attention mass that a step read, and selections that stop at a share of it."""

import dataclasses

import numpy as np
import pytest

import oracle
from harness import DTYPES
from winnow import InvalidArgumentError, Selection

TRANSPORTS = ["lane"]


def shares(rig, sequence, q, blocks, *, soft_cap=None, sink_logits=None):
    """Per query head, from one row of blocks per KV head: the share that is reported after reading
    them, and the share that is expected before."""
    s, (k, v), stored = rig.spec, rig.held[sequence], sequence.representations()
    logits = oracle.Logits(s.head_dim**-0.5, soft_cap)
    plan = oracle.Plan.of(len(k), s.window, s.block_size, Selection())

    def exact(rows):
        tokens = [[t for t in plan.view if t // s.block_size in set(row)] for row in rows]
        return oracle.attention(q, k, v, tokens, logits, sink_logits)[1]

    skipped, hoped = [], []
    query = next(oracle.Query.roundings(q, rig.channel_scales(), logits))
    for kv_head in range(s.kv_heads):
        if_skipped, if_read = oracle.weights(query, stored, kv_head, s.block_size)
        first = stored.start // s.block_size
        unread = np.setdiff1d(plan.blocks, blocks[kv_head]) - first
        chosen = np.setdiff1d(blocks[kv_head], [-1, *plan.always]) - first
        skipped.extend(oracle.log_sum_exp(if_skipped[:, unread], 1))
        hoped.extend(oracle.log_sum_exp(if_read[:, chosen], 1))
    expected = np.logaddexp(exact([plan.always] * s.kv_heads), hoped)
    return [1 / (1 + np.exp(skipped - read)) for read in (exact(blocks), expected)]


def peaked(rig, tokens):
    """A sequence, and a query whose heads each have a few keys of very different weight."""
    sequence, (k, v), q = rig.sequence(), rig.kv(tokens), rig.q(1)
    heads_per_kv = rig.q_heads // rig.spec.kv_heads
    for head, direction in enumerate(oracle.wide(q[0])):
        for logit in (13, 11.5, 10):
            key = logit * rig.spec.head_dim**0.5 * direction / (direction @ direction)
            k[rig.random.integers(tokens), head // heads_per_kv] = key
    rig.append(sequence, k, v)
    return sequence, q


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ({}, {}),
        ({"channel_scales": np.geomspace(0.7, 1.4, 128).reshape(1, 2, 64)}, {}),
        ({"block_size": 128, "heads_per_kv": 7, "head_dim": 80}, {"soft_cap": 8.0}),
        ({"window": 2500, "rollback": 0}, {"sink_logits": np.array([9.0, -3, 12, 0])}),
    ],
)
def test_the_estimate(make_rig, dtype, spec, options):
    rig = make_rig(dtype=dtype, **spec)
    sequence, q = peaked(rig, 4000)
    batch = [rig.sequence(), sequence, rig.sequence(300)]
    result = rig.cache.attend(
        batch,
        0,
        q.repeat(3, 0),
        selection=Selection(budget=640),
        return_blocks=True,
        return_mass=True,
        **options,
    )
    expected, _ = shares(rig, sequence, q[0], result.blocks[1], **options)
    np.testing.assert_allclose(result.mass[1], expected, atol=2e-3)
    assert (result.mass[[0, 2]] == 1).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads_per_kv", [3, 11])
def test_a_sampled_step_reports_its_keys_own_share_of_what_they_stand_for(
    make_rig, dtype, heads_per_kv
):
    rig = make_rig(dtype=dtype, heads_per_kv=heads_per_kv, method="sample")
    sequence, q = peaked(rig, 4000)
    # The second has stripes that draw all their keys, and the last is exact.
    batch = [sequence, rig.fork(sequence, 650), rig.sequence(300)]
    q, sinks = q.repeat(4, 0), np.linspace(0, 9, rig.q_heads)
    options = rig.listing({"selection": Selection(budget=640), "sink_logits": sinks})
    result = rig.cache.attend(batch, 0, q, lengths=[2, 1, 1], return_mass=True, **options)
    for row, own in enumerate([sequence, *batch]):
        tokens = [t[t >= 0] for t in result.tokens[row]]
        _, read = oracle.attention(q[row], *rig.held[own], tokens, oracle.Logits(1 / 8), sinks)
        np.testing.assert_allclose(result.mass[row], np.exp(read - result.lse[row]), atol=1e-4)
    assert result.mass[0].min() < 0.99


@pytest.mark.sanitize
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("mass", [0.001, 0.5, 0.8, 0.999])
def test_stopping_at_a_share(make_rig, mass, shared):
    rig = make_rig(dtype="bfloat16", heads_per_kv=3)
    sequence, q = peaked(rig, 3000)
    capped = Selection(budget=1500, shared=shared)
    whole = rig.attend([sequence], q, selection=capped)
    selection = dataclasses.replace(capped, mass=mass)
    result = rig.cache.attend(
        [sequence], 0, q, selection=selection, return_blocks=True, return_mass=True
    )

    (scores,), (cap,) = rig.cache.score([sequence], 0, q, selection=capped)
    counts = (result.blocks[0] >= 0).sum(1)
    best = [oracle.top_k(row, count).tolist() for row, count in zip(scores, counts, strict=True)]
    assert result.blocks[0].tolist() == [sorted(b) + [-1] * (cap - len(b)) for b in best]
    assert whole.bytes_read - result.bytes_read == (cap - counts).sum() * 16 * 256
    tokens = result.blocks[0, :, :, None] * 16 + np.arange(16)
    rig.check_output(result, 0, sequence, q, tokens, range(3000))

    reported, enough = shares(rig, sequence, q[0], best)
    _, one_fewer = shares(rig, sequence, q[0], [b[:-1] for b in best])
    np.testing.assert_allclose(result.mass[0], reported, atol=2e-3)
    worst = (lambda x: x.min().repeat(2)) if shared else (lambda x: x.reshape(2, 3).min(1))
    always = np.isposinf(scores).sum(1)
    assert ((worst(enough) > mass - 2e-3) | (counts == cap)).all()
    assert ((worst(one_fewer) < mass + 2e-3) | (counts == always)).all()
    assert not shared or best[0] == best[1]
    assert mass != 0.5 or ((always < counts) & (counts < cap / 2)).all()


def test_tokens_stop_as_if_stepped_alone(make_rig):
    rig = make_rig()
    sequence, q = rig.sequence(2000), 2 * rig.q(5)
    options = {"selection": Selection(budget=800, mass=0.6), "return_blocks": True}
    together = rig.cache.attend([sequence], 0, q, lengths=[5], **options)
    alone = [
        rig.cache.attend([sequence], 0, q[[i]], positions=[1995 + i], **options) for i in range(5)
    ]
    for blocks, one in zip(together.blocks, alone, strict=True):
        assert blocks[blocks >= 0].tolist() == one.blocks[one.blocks >= 0].tolist()
    assert together.bytes_read == sum(one.bytes_read for one in alone)
    assert together.mass is None


@pytest.mark.parametrize(
    ("representation", "options", "message"),
    [
        ("sketch", {"selection": Selection(mass=1)}, "mass is 1, and must be above 0 and below 1"),
        ("sketch", {"selection": Selection(mass=0)}, "mass is 0,"),
        ("sketch", {"selection": Selection(mass=np.nan)}, "mass is nan,"),
        ("sketch", {"selection": Selection(mass=0.9, dense=True)}, "takes no .* mass"),
        ("sketch", {"return_mass": True, "blocks": np.zeros((1, 2, 1), int)}, "needs a selection"),
        ("mean", {"selection": Selection(mass=0.9)}, "mass needs the sketch"),
        ("min_max", {"return_mass": True}, "return_mass needs the sketch"),
    ],
)
def test_what_cannot_be_weighed(make_rig, representation, options, message):
    rig = make_rig(representation=representation)
    with pytest.raises(InvalidArgumentError, match=message):
        rig.cache.attend([rig.sequence(10)], 0, rig.q(1), **options)


def test_scores_take_no_mass(make_rig):
    rig = make_rig()
    with pytest.raises(InvalidArgumentError, match="no meaning for Score"):
        rig.cache.score([rig.sequence(10)], 0, rig.q(1), selection=Selection(mass=0.9))
