"""A bad request gets a typed error that names the cause, and changes nothing."""

import numpy as np
import pytest

import winnow
from harness import Rig
from winnow import InvalidArgumentError, Selection

Q, K = np.ones((2, 4, 64), np.float32), np.ones((2, 2, 64), np.float32)
NAMED = np.zeros((2, 2, 1), int)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": K[:1]}, r"k has shape \[1, 2, 64\], and must be .* = \[2, 2, 64\]"),
        ({"v": K[..., :32]}, r"v has shape \[2, 2, 32\], and must be .* = \[2, 2, 64\]"),
        ({"v": None}, "v is missing"),
        ({"q": Q[0]}, r"q has shape \[4, 64\], and must be .* = \[2, any, 64\]"),
        ({"q": Q[:, :3]}, "q has 3 heads, and must have a multiple of the 2 kv_heads"),
        ({"k": K.astype("float16")}, "k has dtype float16, and must be float32"),
        ({"q": Q.astype("float64")}, "q has dtype float64, and must be float32"),
        ({"q": Q.astype("uint16")}, "q has dtype uint16"),
        ({"q": [[1], [2, 3]]}, "q cannot be read as an array"),
        ({"layer": 1}, "layer is 1, and must be from 0 to 0"),
        ({"layer": [0, -1]}, "item 1: layer is -1"),
        ({"layer": 0.5}, "layer has dtype float64, and must hold integers"),
        ({"layer": 2**70}, "layer is 1180591620717411303424, and must fit in 64 bits"),
        ({"lengths": [1, 2]}, r"k has shape \[2, 2, 64\], and must be .* = \[3, 2, 64\]"),
        ({"lengths": [3, -1]}, "item 1: its number of tokens is -1"),
        ({"lengths": [2**62, 2**62]}, "its number of tokens is 4611686018427387904"),
        ({"lengths": [2]}, "must have one entry for each of the 2 sequences"),
        ({"scale": 0}, "scale is 0, and must be finite and above 0"),
        ({"scale": "big"}, "scale is 'big', and must be a number"),
        ({"soft_cap": np.nan}, "soft_cap is nan"),
        ({"sink_logits": [1.0]}, r"sink_logits has shape \[1\], and must be \[q_heads\] = \[4\]"),
        ({"selection": Selection(budget=0)}, "budget is 0, and the minimum is 111"),
        ({"selection": Selection(recent=63)}, "selection.recent is 63, and must be from 64"),
        ({"selection": Selection(sinks=-1)}, "selection.sinks is -1"),
        ({"selection": Selection(ratio=1.5)}, "ratio is 1.5, and must be above 0 and at most 1"),
        ({"selection": Selection(budget=999, ratio=0.5)}, "only one of budget, ratio and dense"),
        ({"selection": Selection(dense=True, sinks=4)}, "a dense selection takes no sinks"),
        ({"selection": [None, Selection(budget=5)]}, "item 1: selection.budget is 5"),
        ({"selection": [None]}, "selection has 1 entries"),
        ({"selection": 2048}, "is of type int, and must be a winnow.Selection"),
        ({"blocks": NAMED + 2}, r"item 1: blocks\[1, 0, 0\] is 2, and must be from -1 to 1"),
        ({"tokens": NAMED - 2}, r"tokens\[0, 0, 0\] is -2"),
        ({"tokens": NAMED.repeat(2, 2)}, r"tokens\[0, 0, 1\] is 0, which .* already"),
        ({"blocks": NAMED[:1]}, r"blocks has shape \[1, 2, 1\]"),
        ({"blocks": NAMED, "tokens": NAMED}, "blocks and tokens cannot both"),
        ({"blocks": NAMED, "selection": winnow.DENSE}, "selection cannot be combined with blocks"),
        ({"positions": [1, 2, 3]}, "positions has 3 entries"),
        ({"positions": [40, 42], "lengths": [2, 0]}, "positions of a write must be consecutive"),
        ({"out": Q[:1]}, r"out is float32 \[1, 4, 64\], and must be float32 \[2, 4, 64\]"),
    ],
)
def test_a_bad_step_changes_nothing(make_rig, change, message):
    rig = make_rig()
    sequences = [rig.sequence(40), rig.sequence(20)]
    before = rig.client.status()
    with pytest.raises(InvalidArgumentError, match=message):
        rig.cache.step(sequences, **{"layer": 0, "q": Q, "k": K, "v": K} | change)
    assert rig.client.status() == before
    rig.step(sequences)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": 0}, "layers is 0, and must be from 1 to 1024"),
        ({"kv_heads": 2**40}, "kv_heads is 1099511627776, and must be from 1 to 256"),
        ({"head_dim": 100}, "head_dim is 100, and must be a multiple of 8 from 8 to 576"),
        ({"head_dim": 576}, "value_dim is 576, and must be a multiple of 8 from 8 to 512"),
        ({"value_dim": 128, "value_in_key": True}, "value_dim is 128, .* from 8 to 64"),
        ({"block_size": 48}, "block_size is 48, and must be 16, 32, 64 or 128"),
        ({"dtype": "float64"}, "dtype is 'float64', and must be one of float16, bfloat16, float32"),
        ({"representation": "max"}, "representation is 'max'"),
        ({"window": 0}, "window is 0"),
        ({"rollback": 5}, "rollback is 5, but needs a window"),
        ({"name": ""}, "the length of name is 0"),
    ],
)
def test_a_bad_cache_is_not_made(client, change, message):
    with pytest.raises(InvalidArgumentError, match=message):
        client.cache(**{"name": "c", "layers": 1, "kv_heads": 1, "head_dim": 64} | change)
    assert client.caches() == []


def test_errors_name_the_items_at_fault(make_rig):
    rig = make_rig()
    a, b, gone, also_gone = (rig.sequence(10) for _ in range(4))
    rig.cache.release([gone, also_gone])
    stranger = make_rig().sequence()
    cases = [
        ([a, gone, b, also_gone], {}, winnow.SequenceLostError, "released", (1, 3)),
        ([a, b, a], {}, InvalidArgumentError, "item 0's too, and may appear only once", (2,)),
        ([stranger, a], {}, InvalidArgumentError, "belongs to cache", (0,)),
        (
            [a, b],
            {"positions": [10, 9]},
            winnow.FailedPreconditionError,
            "position is 9, .* 10",
            (1,),
        ),
    ]
    for sequences, options, kind, message, items in cases:
        with pytest.raises(kind, match=message) as raised:
            rig.step(sequences, **options)
        assert raised.value.items == items
    assert (a.length(), b.length()) == (10, 10)


def test_bad_arguments_about_sequences(make_rig):
    rig = make_rig()
    sequence, q = rig.sequence(10), rig.q(1)
    cases = {
        "length is 11, and must be from 0 to 10": lambda: sequence.truncate(11),
        "length is -1": lambda: sequence.fork(-1),
        "stop is 11, and must be from 0 to 10": lambda: sequence.read(stop=11),
        "start is 6, and must be from 0 to 5": lambda: sequence.read(start=6, stop=5),
        "layer is 1": lambda: sequence.representations(1),
        "layer is -1": lambda: sequence.length(-1),
        "lease is 0 seconds": lambda: rig.cache.create_sequence(lease=0),
        "count is 4097, and must be from 0 to 4096": lambda: rig.cache.create_sequences(4097),
        r"positions\[0\] is 10, .* to 9": lambda: rig.cache.attend(sequence, 0, q, positions=[10]),
        "unless attention is causal": lambda: rig.cache.attend(
            sequence, 0, q, positions=[1], causal=False
        ),
        "dense, which has no scores": lambda: rig.cache.score(
            sequence, 0, q, selection=winnow.DENSE
        ),
        "must be a winnow.Sequence": lambda: rig.cache.attend([sequence.handle], 0, q),
    }
    for message, call in cases.items():
        with pytest.raises(InvalidArgumentError, match=message):
            call()
    with pytest.raises(winnow.SequenceLostError, match="not of the form"):
        rig.cache.sequence("made up")
    assert sequence.length() == 10


def test_a_latent_cache_needs_a_scale_and_no_v(make_rig):
    rig = make_rig(value_dim=32, value_in_key=True)
    sequences = [rig.sequence(), rig.sequence()]
    with pytest.raises(InvalidArgumentError, match="scale is missing"):
        rig.cache.step(sequences, 0, Q, K)
    with pytest.raises(InvalidArgumentError, match="v is given"):
        rig.cache.append(sequences, 0, K, K[..., :32])


def test_a_full_pool(start_server):
    with winnow.connect(start_server(memory="4MiB").address) as client:
        rig = Rig(client)
        a, b = rig.sequence(1000), rig.sequence(1003)
        before = client.status()
        with pytest.raises(
            winnow.ResourceExhaustedError, match=r"the pool is full.*4194304"
        ) as raised:
            rig.cache.append([a, b], 0, *rig.kv(5010), lengths=[10, 5000])
        assert raised.value.items == (1,)
        assert client.status() == before

        filler = rig.sequence()
        for _ in range(200):
            try:
                rig.append(filler, *rig.kv(16))
            except winnow.ResourceExhaustedError:
                break
        assert filler.length() < 200 * 16
        # What needs no new page still works, and nothing was evicted.
        fork = rig.fork(b)
        with pytest.raises(winnow.ResourceExhaustedError):
            rig.step([fork])
        rig.truncate(fork, 900)
        rig.attend([a, b, fork], rig.q(3), selection=Selection(budget=256))
        rig.step([a])
        filler.release()
        rig.step([fork, b])


def test_requests_over_the_limits(start_server):
    server = start_server(memory="64MiB", workspace="16MiB", max_request_size="4MiB")
    with winnow.connect(server.address) as client:
        rig = Rig(client)
        sequence = rig.sequence(100)
        with pytest.raises(winnow.ResourceExhaustedError, match="k and v take 5120000 bytes"):
            rig.append(sequence, *rig.kv(5000))
        with pytest.raises(winnow.ResourceExhaustedError, match=r"step\.k takes 1536000 bytes"):
            rig.cache.step(sequence, 0, rig.q(3000), *rig.kv(3000), lengths=3000)
        wide = Rig(client, kv_heads=1, heads_per_kv=1024, head_dim=576, value_dim=8)
        with pytest.raises(winnow.ResourceExhaustedError, match="--workspace"):
            wide.step([wide.sequence()])
        rig.step([sequence])
