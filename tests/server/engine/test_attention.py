"""Attention's output, over every shape and option."""

import numpy as np
import pytest

import winnow
from harness import DTYPES, Rig, assert_close
from winnow import DENSE, Selection

TRANSPORTS = ["lane"]

SPARSE = Selection(budget=512)
MLA = {"kv_heads": 1, "head_dim": 576, "value_dim": 512, "value_in_key": True}

SHAPES = {
    "mha": {"heads_per_kv": 1, "kv_heads": 3, "head_dim": 64},
    "mqa": {"heads_per_kv": 16, "kv_heads": 1, "head_dim": 128},
    "group3-dim80": {"heads_per_kv": 3, "head_dim": 80, "block_size": 32},
    "group5-dim96": {"heads_per_kv": 5, "head_dim": 96, "block_size": 64},
    "group7-dim256": {"heads_per_kv": 7, "head_dim": 256, "block_size": 128},
    "group71-dim8": {"heads_per_kv": 71, "kv_heads": 1, "head_dim": 8},
    "dim72-value24": {"heads_per_kv": 4, "head_dim": 72, "value_dim": 24},
    "dim192-value136": {"heads_per_kv": 2, "head_dim": 192, "value_dim": 136},
    "dim328": {"heads_per_kv": 2, "kv_heads": 1, "head_dim": 328},
    "dim512": {"heads_per_kv": 2, "head_dim": 512},
    "mla16": {"heads_per_kv": 16, **MLA},
    "mla128": {"heads_per_kv": 128, **MLA, "block_size": 64},
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_decode_and_prefill_in_one_batch(make_rig, shape, dtype, method):
    rig = make_rig(method=method, dtype=dtype, **SHAPES[shape])
    sequences = [rig.sequence(n) for n in (1300, 700, 0, 1100, 50, 333)]
    options = {"scale": 0.03} if rig.spec.value_in_key else {}
    selection = [SPARSE, DENSE, DENSE, SPARSE, SPARSE, DENSE]
    rig.step(sequences, [1, 1, 37, 3, 0, 6], selection=selection, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "spec",
    [
        {"dtype": "bfloat16", "heads_per_kv": 4, "head_dim": 128},
        {"dtype": "float16", "heads_per_kv": 3, "head_dim": 72},
        {"dtype": "float32", "heads_per_kv": 1, "block_size": 64, "window": 700},
        {"dtype": "bfloat16", "heads_per_kv": 16, **MLA},
        {"dtype": "bfloat16", "heads_per_kv": 4, "head_dim": 80, "fp8": True},
    ],
    ids=["bfloat16", "float16", "float32", "mla", "fp8"],
)
def test_a_little_of_everything(make_rig, spec, method):
    if method == "blocks" and spec["dtype"] == "float16":
        spec = spec | {"representation": "min_max"}
    rig = make_rig(method=method, **spec)
    first = rig.sequence(1085)
    sequences = [first, rig.fork(first, 1060), rig.sequence(), rig.sequence(300)]
    rig.step(sequences, [4, 1, 20, 1], selection=Selection(budget=384), scale=0.05)
    assert np.array_equal(first.read(start=1000)[0], rig.held[first][0][1000:])


@pytest.mark.parametrize("block", [16, 128])
def test_lengths_around_a_block_are_exact(make_rig, block, method):
    rig = make_rig(method=method, block_size=block)
    sequences = [rig.sequence(n - 1) for n in (1, block - 1, block, block + 1, 511, 512)]
    result = rig.step(sequences, selection=SPARSE)
    assert result.bytes_read == result.dense_bytes


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_query_that_sees_nothing_gets_zero(make_rig, dtype, method):
    rig = make_rig(method=method, dtype=dtype)
    result = rig.attend([rig.sequence(), rig.sequence(2)], rig.q(5), [1, 4])
    assert not result.output[:3].any()
    assert np.isneginf(result.lse[:3]).all()
    rig.attend([rig.sequence()], rig.q(1), sink_logits=np.array([-np.inf, -3, 0, 12], np.float32))


def test_an_empty_batch(make_rig, method):
    rig = make_rig(method=method)
    assert rig.step([], []).output.shape == (0, 4, 64)
    assert rig.step([rig.sequence(5)], [0]).lse.shape == (0, 4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("selection", [DENSE, SPARSE], ids=["dense", "sparse"])
def test_scale_soft_cap_and_sink_logits(make_rig, dtype, selection, method):
    rig = make_rig(method=method, dtype=dtype, heads_per_kv=3)
    sinks = np.array([-np.inf, -3, 0, 4, 9, 12], np.float32)
    sequences = [rig.sequence(2500), rig.sequence()]
    rig.step(sequences, [2, 19], selection=selection, scale=0.3, soft_cap=5.0, sink_logits=sinks)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_logits_that_keep_rising(make_rig, dtype):
    rig = make_rig(dtype=dtype)
    sequence, (k, v), q = rig.sequence(), rig.kv(900), rig.q(1)
    k[:, :, 0], q[:, :, 0] = np.linspace(-12, 12, 900)[:, None], 16
    rig.append(sequence, k, v)
    rig.attend([sequence], q, selection=DENSE)


@pytest.mark.parametrize("dtype", DTYPES)
def test_chunked_prefill(make_rig, dtype):
    rig = make_rig(dtype=dtype, heads_per_kv=4)
    sequence = rig.sequence()
    for chunk in (150, 1, 77, 130):
        rig.step([sequence], [chunk], selection=DENSE)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "head_dim", "window"), [("bfloat16", 128, None), ("float16", 64, 700)]
)
def test_exact_rounds_of_drafts(make_rig, dtype, head_dim, window):
    rig = make_rig(dtype=dtype, heads_per_kv=4, head_dim=head_dim, window=window)
    sequences = [rig.sequence(n) for n in (2500, 0, 125, 1000)]
    rig.step(sequences, [9, 3, 16, 1], selection=DENSE)

    q, (k, v) = rig.q(9), rig.kv(9)
    k[5:], v[5:] = np.nan, np.nan
    alone = rig.fork(sequences[0])
    result = rig.cache.step(sequences[:1], 0, q, k, v, lengths=[9], selection=DENSE)
    rig.append(alone, k[:5], v[:5])
    expected = rig.attend([alone], q[:5], [5], selection=DENSE)
    assert_close(result.output[:5], expected.output.astype("float64"), 1e-2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("selection", [DENSE, SPARSE], ids=["dense", "sparse"])
def test_a_token_sees_nothing_after_it(make_rig, dtype, selection):
    rig = make_rig(dtype=dtype)
    sequence, alone = rig.sequence(1020), rig.sequence()
    rig.append(alone, *rig.held[sequence])
    q, (k, v) = rig.q(90), rig.kv(90)
    k[7:], v[7:] = np.nan, np.nan
    options = rig.listing({"selection": selection})
    result = rig.cache.step([sequence], 0, q, k, v, lengths=[90], **options)
    for i in range(7):
        rig.append(alone, k[i : i + 1], v[i : i + 1])
        (blocks,) = rig.attend([alone], q[i : i + 1], selection=selection).blocks
        assert np.array_equal(result.blocks[i, :, : blocks.shape[1]], blocks)
        tokens = blocks[:, :, None] * 16 + np.arange(16)
        rig.check_output(result, i, alone, q, tokens, range(1021 + i))


@pytest.mark.parametrize("window", [1, 40, 1000])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sliding_window(make_rig, window, dtype, method):
    rig = make_rig(method=method, dtype=dtype, window=window)
    long, short = rig.sequence(3333), rig.sequence()
    rig.step([long, short], [3, 100], selection=SPARSE)
    rig.step([long, short], [50, 1], selection=DENSE)


def test_positions_and_non_causal_queries(make_rig, method):
    rig = make_rig(method=method)
    sequences = [rig.sequence(2100), rig.sequence(90)]
    for selection in (DENSE, SPARSE):
        rig.attend(
            sequences, rig.q(6), [4, 2], positions=[2099, 0, 1500, 600, 89, 3], selection=selection
        )
        rig.attend(sequences, rig.q(6), [4, 2], causal=False, selection=selection)
    q = rig.q(5)
    by_start = rig.cache.attend(sequences, 0, q, lengths=[3, 2], positions=[10, 20])
    by_token = rig.attend(sequences, q, [3, 2], positions=[10, 11, 12, 20, 21])
    assert np.array_equal(by_start.output, by_token.output)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("unit", "size"), [("blocks", 16), ("tokens", 1)])
def test_the_caller_names_what_to_read(make_rig, dtype, unit, size):
    rig = make_rig(dtype=dtype, value_dim=32, window=1400, rollback=0)
    sequence, q = rig.sequence(1700), rig.q(3)
    named = np.stack([rig.random.permutation(-(-1700 // size))[:101] for _ in range(6)]).reshape(
        3, 2, -1
    )
    named[0, 0, 5:90] = -1
    named[1, 1] = -1
    result = rig.cache.attend([sequence], 0, q, lengths=[3], **{unit: named})
    for row in range(3):
        tokens = named[row, :, :, None] * size + np.arange(size)
        rig.check_output(result, row, sequence, q, tokens, range(298 + row, 1698 + row))
    assert np.isneginf(result.lse[1, 2:]).all()


def test_items_at_different_layers_share_a_request(make_rig):
    rig = make_rig(layers=3)
    a, b = rig.cache.create_sequences(2)
    q, (k, v) = rig.q(9), rig.kv(9)
    mixed = rig.cache.step([a, b], [2, 1], q, k, v, lengths=[4, 5])
    assert (a.describe().lengths, b.describe().lengths) == ([0, 0, 4], [0, 5, 0])
    alone = rig.cache.step([b], 0, q[4:], k[4:], v[4:], lengths=[5])
    np.testing.assert_allclose(mixed.output[4:], alone.output, atol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_poisoned_sequence_leaves_its_batch_mates_alone(make_rig, dtype, poison):
    rig = make_rig(dtype=dtype)
    before, bad, after = rig.sequence(1500), rig.sequence(), rig.sequence(30)
    k, v = rig.kv(1500)
    k[::7], v[::5] = poison, poison
    rig.append(bad, k, v)
    q = rig.q(3)
    result = rig.cache.attend([before, bad, after], 0, q, **rig.listing({"selection": SPARSE}))
    assert all(len(set(row)) == 32 and 0 <= min(row) <= max(row) < 94 for row in result.blocks[1])
    for row, sequence in [(0, before), (2, after)]:
        tokens = result.blocks[row, :, :, None] * 16 + np.arange(16)
        rig.check_output(result, row, sequence, q, tokens, range(len(rig.held[sequence][0])))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_million_tokens(start_server, dtype, method):
    with winnow.connect(start_server(memory="1GiB").address) as client:
        rig = Rig(client, dtype=dtype, kv_heads=1, head_dim=32, method=method)
        sequence = rig.sequence(2**20 + 5)
        rig.step([sequence])
        rig.step([sequence], selection=DENSE)


@pytest.mark.sanitize
def test_pages_beyond_four_gibibytes(start_server, device):
    if device == "cpu":
        pytest.skip("fills 4 GiB of memory, which only a GPU is sure to have")
    with winnow.connect(start_server(memory="5GiB").address) as client:
        # One token takes a page of 128 MiB.
        ballast = Rig(client, kv_heads=256, head_dim=512, block_size=128, representation="mean")
        sequences = ballast.cache.create_sequences(32)
        ballast.cache.append(sequences, 0, *ballast.kv(32))
        status = client.status()
        assert status.total_bytes - status.free_bytes >= 2**32
        rig = Rig(client, dtype="bfloat16", head_dim=128, heads_per_kv=4)
        rig.step([rig.sequence(3000), rig.sequence(100)], [1, 20])
