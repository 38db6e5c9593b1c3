"""Sparse prefill, stage by stage: the bands that are read, and then the output over those."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import oracle
import prefill_oracle
import winnow
from harness import DTYPES
from paged_engine import host, to_torch
from prefill_oracle import BAND
from server.engine.test_attention import MLA
from server.engine.test_prefill import uneven_prompt
from winnow import Prefill, paged

# A GPU's probes see float32 rounded to bfloat16.
SHARE_TOLERANCE = {"cpu": 1e-3, "cuda": 3e-2}


def run(rig, sequences, counts, q, prefill=None, prompts=None, selection=winnow.DENSE, **options):
    cache = rig.cache
    plan = paged.plan(
        cache.pages,
        *cache.batch(sequences, counts),
        q_heads=rig.q_heads,
        selection=selection,
        window=rig.spec.window,
        prompts=prompts or [True] * len(counts),
        prefill=prefill,
    )
    return paged.attend(plan, cache.pages, to_torch(q, cache.device), return_lse=True, **options)


def check(rig, sequences, counts, q, mass=0.9, **options):
    """Returns the share of their keys that the queries read."""
    results = run(rig, sequences, counts, q, Prefill(mass), return_blocks=True, **options)
    output, lse, blocks = map(host, results)
    result = SimpleNamespace(output=output, lse=lse)
    size, logits = rig.spec.block_size, rig._logits(**options)
    first_rows, read, seen = np.cumsum([0, *counts]), 0, 0
    for sequence, count, first in zip(sequences, counts, first_rows, strict=False):
        positions = range(sequence.length() - count, sequence.length())
        expected = {}
        for queries in prefill_oracle.sparse_bands(positions):
            row = first + queries.start - positions.start
            shares = prefill_oracle.shares(q[row:], rig.held[sequence][0], queries, logits)
            bands = [np.unique(own[own >= 0] * size // BAND) for own in blocks[row]]
            for pair in zip(shares, bands, strict=True):
                prefill_oracle.assert_fewest(*pair, mass, SHARE_TOLERANCE[rig.cache.device])
            expected |= dict.fromkeys(queries, bands)

        for row, position in enumerate(positions, first):
            visible = np.arange(position // size + 1)
            for head, own in enumerate(blocks[row]):
                if position in expected:
                    wanted = visible[np.isin(visible * size // BAND, expected[position][head])]
                else:
                    wanted = visible
                assert np.array_equal(own[: len(wanted)], wanted)
                assert (own[len(wanted) :] == -1).all()
                read, seen = read + len(wanted), seen + len(visible)
            if position % BAND in (0, 64, BAND - 1) or position in (positions[0], positions[-1]):
                tokens = blocks[row][:, :, None] * size + np.arange(size)
                rig.check_output(result, row, sequence, q, tokens, range(position + 1), **options)
    return read / seen


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "spec",
    [
        {"heads_per_kv": 4, "head_dim": 128},
        {"heads_per_kv": 7, "page_tokens": 192},
        {"heads_per_kv": 1, "head_dim": 40, "block_size": 128},
        {"heads_per_kv": 16, "kv_heads": 1, "fp8": True},
        {"heads_per_kv": 16, "kv_heads": 1},
        {"heads_per_kv": 9, **MLA},
    ],
    ids=["usual", "seven", "one", "fp8", "sixteen", "mla"],
)
def test_a_chunk_over_a_cached_prefix(make_rig, dtype, spec):
    rig = make_rig(dtype=dtype, **spec)
    sequence, q = uneven_prompt(rig, 4700, 290)
    assert check(rig, [sequence], [290], q, scale=rig.spec.head_dim**-0.5) < 0.7


@pytest.mark.sanitize
def test_a_batch_of_prompts_of_which_some_are_too_short_to_gain(make_rig):
    rig = make_rig(dtype="bfloat16", heads_per_kv=2)
    shapes = [(4300, 400), (5000, 127), (300, 300), (4097, 128), (4500, 129)]
    sequences, queries = zip(*(uneven_prompt(rig, *shape) for shape in shapes), strict=True)
    counts = [count for _, count in shapes]
    assert check(rig, sequences, counts, np.concatenate(queries), soft_cap=20) < 0.9


def test_a_long_prefix(make_rig):
    rig = make_rig(dtype="float16", kv_heads=1, heads_per_kv=4)
    sequence, q = uneven_prompt(rig, 20_000, 128)
    assert check(rig, [sequence], [128], q, mass=0.98) < 0.7


def test_generated_tokens_beside_a_prompt_keep_their_selection(make_rig):
    rig = make_rig(dtype="bfloat16", heads_per_kv=4)
    (prompt, own), decoding, q = uneven_prompt(rig, 4500, 200), rig.sequence(3000), rig.q(1)
    options = {"selection": winnow.Selection(budget=512), "return_tokens": True}
    both = run(
        rig, [decoding, prompt], [1, 200], np.concatenate([q, own]), Prefill(), [0, 1], **options
    )
    first = run(rig, [decoding], [1], q, None, [0], **options)
    second = run(rig, [prompt], [200], own, Prefill(), **options)
    for rows, alone in [(slice(0, 1), first), (slice(1, None), second)]:
        width = min(both[2].shape[2], alone[2].shape[2])
        assert torch.equal(both[2][rows, :, :width], alone[2][..., :width])
        torch.testing.assert_close(both[0][rows], alone[0], atol=1e-2, rtol=2e-2)
    assert 500 < (first[2] >= 0).sum(2).max() <= 512
    assert (second[2][-1] >= 0).sum(1).max() < 4400


def test_a_window_stays_exact(make_rig):
    rig = make_rig(window=4400)
    sequence, q = uneven_prompt(rig, 4700, 200)
    sparse, exact = (run(rig, [sequence], [200], q, prefill)[0] for prefill in (Prefill(0.5), None))
    assert torch.equal(sparse, exact)


def test_a_key_that_is_nan_is_read(make_rig):
    rig = make_rig(dtype="bfloat16")
    sequence = rig.sequence()
    k, v = rig.kv(4500)
    k[1000, 1, 3] = np.nan
    rig.append(sequence, k, v)
    output = oracle.wide(host(run(rig, [sequence], [200], rig.q(200), Prefill(0.1))[0]))
    assert np.isfinite(output[:, :2]).all()
    assert np.isnan(output[:, 2:]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefill": Prefill(1)}, "mass is 1, and must be above 0 and below 1"),
        ({"prefill": Prefill(float("nan"))}, "mass is nan"),
        ({"prefill": Prefill("much")}, "mass is 'much'"),
        ({"prefill": 0.98}, "prefill is 0.98, and must be a winnow.Prefill"),
        ({"prefill": Prefill(), "prompts": None}, "prefill is given, and needs prompts"),
        ({"selection": Prefill()}, "must be a winnow.Selection"),
    ],
)
def test_bad_options(make_rig, options, message):
    rig = make_rig()
    batch = rig.cache.batch([rig.sequence(10)], [10])
    with pytest.raises(winnow.InvalidArgumentError, match=message):
        paged.plan(rig.cache.pages, *batch, q_heads=4, **{"prompts": [True]} | options)
