"""Sparse prefill on a server. It reports no lists, so it is held against the library, which
tests/kernels/test_bands.py holds against the oracle."""

import numpy as np
import pytest

import oracle
import winnow
from harness import TOLERANCE, assert_close
from paged_engine import PagedRig, host, to_torch
from prefill_oracle import BAND
from winnow import Prefill, paged


def uneven_prompt(rig, length, count):
    """A sequence whose bands of keys differ widely in attention, and its last queries."""
    (k, v), q = rig.kv(length), rig.q(count)
    dim = rig.spec.head_dim
    pull = rig.random.standard_normal((length // BAND + 1, rig.spec.kv_heads)).repeat(BAND, 0)
    k[..., 0] = pull[:length] * dim**0.25 * 1.5
    q = (q / 2).astype(k.dtype)
    q[..., 0] = dim**0.25 * 1.5
    sequence = rig.sequence()
    rig.append(sequence, k, v)
    return sequence, q


@pytest.mark.parametrize("spec", [{"dtype": "bfloat16"}, {"dtype": "float32"}, {"host": True}])
def test_it_equals_the_library_however_the_request_is_sliced(make_rig, device, spec):
    shape = {"heads_per_kv": 8, "head_dim": 128, "dtype": spec.get("dtype", "float16")}
    rig, local = make_rig(**shape | spec), PagedRig(device, **shape)
    (sequence, q), decoding = uneven_prompt(rig, 5000, 1100), rig.sequence(100)
    result = rig.cache.attend(
        [decoding, sequence],
        0,
        np.concatenate([rig.q(1), q]),
        lengths=[1, len(q)],
        selection=[None, Prefill(0.9)],
    )

    copy = local.sequence()
    local.append(copy, *rig.held[sequence])
    pages, batch = local.cache.pages, local.cache.batch([copy], [len(q)])
    options = {"selection": winnow.DENSE, "prompts": [True], "prefill": Prefill(0.9)}
    plan = paged.plan(pages, *batch, q_heads=rig.q_heads, **options)
    output, blocks = map(host, paged.attend(plan, pages, to_torch(q, device), return_blocks=True))
    for own, expected in zip(result.output[1:], output, strict=True):
        assert_close(own, oracle.wide(expected), TOLERANCE[shape["dtype"]])

    row_bytes, positions = q[0, 0].nbytes, np.arange(3900, 5000)
    skipped = 16 * (positions[:, None] // 16 + 1 - (blocks >= 0).sum(2)).sum()
    probed = 8 * 2 * np.minimum(np.arange(4096, 5000, BAND) + BAND, 5000).sum()
    assert result.bytes_read == result.dense_bytes + (probed - 2 * skipped) * row_bytes
    assert result.bytes_read < 0.7 * result.dense_bytes


def test_a_few_tokens_stay_exact(make_rig):
    rig = make_rig()
    sequence, q = uneven_prompt(rig, 4500, BAND - 1)
    sparse, exact = (
        rig.cache.attend([sequence], 0, q, lengths=[len(q)], selection=selection)
        for selection in (Prefill(0.5), winnow.DENSE)
    )
    assert_close(sparse.output, oracle.wide(exact.output), TOLERANCE["float32"])
    assert sparse.bytes_read == sparse.dense_bytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"selection": Prefill(0)}, "mass is 0, and must be above 0 and below 1"),
        ({"return_blocks": True}, "goes with none of score, return_blocks"),
        ({"return_tokens": True}, "goes with none of score, return_blocks"),
        ({"return_mass": True}, "none of positions, return_mass"),
        ({"positions": [3]}, "none of positions"),
        ({"causal": False}, "needs causal attention"),
    ],
)
def test_what_it_cannot_honour(make_rig, options, message):
    rig = make_rig()
    with pytest.raises(winnow.InvalidArgumentError, match=message):
        rig.cache.attend([rig.sequence(10)], 0, rig.q(1), **{"selection": Prefill()} | options)
