"""FP8 storage: attention is exact over keys and values that were rounded once."""

import ml_dtypes
import numpy as np
import pytest

import oracle
import winnow
from harness import DTYPES, REPRESENTATIONS, Rig
from winnow import DENSE, InvalidArgumentError, ResourceExhaustedError, Selection

TRANSPORTS = ["grpc"]

SHAPES = {
    "gqa": {"heads_per_kv": 4, "head_dim": 128},
    "dim80-value48": {"heads_per_kv": 3, "head_dim": 80, "value_dim": 48, "block_size": 32},
    "mla": {
        "heads_per_kv": 16,
        "kv_heads": 1,
        "head_dim": 576,
        "value_dim": 512,
        "value_in_key": True,
    },
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_decode_and_prefill(make_rig, shape, dtype):
    rig = make_rig(fp8=True, dtype=dtype, **SHAPES[shape])
    first = rig.sequence(1300)
    sequences = [first, rig.fork(first, 1001), rig.sequence(), rig.sequence(700)]
    sparse = Selection(budget=512)
    rig.step(sequences, [1, 3, 37, 1], selection=[sparse, sparse, DENSE, DENSE], scale=0.05)


@pytest.mark.parametrize("representation", REPRESENTATIONS)
@pytest.mark.parametrize("dim", [32, 128])
def test_representations_are_those_of_the_rounded_keys(make_rig, representation, dim):
    spec = {"representation": representation, "head_dim": dim, "dtype": "bfloat16"}
    rig, plain = make_rig(fp8=True, **spec), make_rig(**spec)
    sequence, copy, q = rig.sequence(1100), plain.sequence(), rig.q(1)
    plain.append(copy, *rig.held[sequence])
    scores = rig.cache.score([sequence], 0, q).scores
    np.testing.assert_allclose(scores, plain.cache.score([copy], 0, q).scores, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_magnitude_reads_back_rounded(make_rig, dtype):
    rig = make_rig(fp8=True, dtype=dtype)
    sequence, (k, v) = rig.sequence(), rig.kv(300)
    info = ml_dtypes.finfo(dtype)
    rows = 2.0 ** rig.random.integers(info.minexp, info.maxexp - 4, (300, 2, 1))
    k = (oracle.wide(k) * rows * 2.0 ** -rig.random.integers(0, 20, k.shape)).astype(dtype)
    k[0], k[1, :, 0], k[2, :, 0] = 0, info.max, info.min
    rig.append(sequence, k, v)
    for stored, expected in zip(sequence.read(), rig.held[sequence], strict=True):
        assert np.isfinite(oracle.wide(stored)).all()
        assert np.array_equal(stored, expected)


@pytest.mark.parametrize("poison", [np.nan, -np.inf])
def test_what_is_not_finite_becomes_nan_and_harms_nothing_else(make_rig, poison):
    rig = make_rig(fp8=True)
    sequence, (k, v) = rig.cache.create_sequence(), rig.kv(1)
    k[0, 0, 5] = 0
    expected = oracle.fp8(k)
    k[0, 0, 5], expected[0, 0, 5] = poison, np.nan
    rig.cache.append([sequence], 0, k, v)
    assert np.array_equal(sequence.read()[0], expected, equal_nan=True)


def test_the_same_pool_holds_more_tokens(start_server):
    def capacity(client, fp8):
        rig = Rig(client, fp8=fp8, kv_heads=8, head_dim=128, dtype="bfloat16")
        sequence, (k, v) = rig.cache.create_sequence(), rig.kv(256)
        try:
            while True:
                rig.cache.append([sequence], 0, k, v, lengths=[256])
        except ResourceExhaustedError:
            tokens = sequence.length()
        sequence.release()
        return tokens

    with winnow.connect(start_server(memory="128MiB").address) as client:
        assert capacity(client, True) >= 1.8 * capacity(client, False)


def test_dims_must_be_multiples_of_16(make_rig):
    with pytest.raises(
        InvalidArgumentError, match=r"value_dim is 24, .* multiple of 16 .* with fp8"
    ):
        make_rig(fp8=True, value_dim=24)
