"""Pages, forks, truncation and windows."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import winnow
from harness import DTYPES, REPRESENTATIONS, Rig
from winnow import DENSE, Selection

SPARSE = Selection(budget=256)


def assert_holds(rig, sequence):
    for stored, expected in zip(sequence.read(), rig.held[sequence], strict=True):
        assert np.array_equal(stored, expected)


def test_caches_are_declared_listed_and_deleted(client):
    spec = {"layers": 2, "kv_heads": 8, "head_dim": 128}
    cache = client.cache("b", **spec)
    assert client.cache("b", **spec, block_size=16, value_dim=128).spec == cache.spec
    assert client.open_cache("b").spec == cache.spec
    with pytest.raises(winnow.AlreadyExistsError, match="kv_heads: 8 -> 4"):
        client.cache("b", **spec | {"kv_heads": 4})
    client.cache("a\nü", **spec, window=100)
    sequence = cache.create_sequence()
    first, second = client.caches()
    assert (first.name, first.spec.window, first.spec.rollback) == ("a\nü", 100, 256)
    assert second == cache.describe()
    assert (second.sequences, second.bytes_per_token) == (1, 2 * 8 * (512 + 19.25))

    with pytest.raises(winnow.FailedPreconditionError, match="holds 1 sequences"):
        client.delete_cache("b")
    client.delete_cache("b", force=True)
    client.delete_cache("b")
    with pytest.raises(winnow.SequenceLostError):
        sequence.length()
    with pytest.raises(winnow.NotFoundError, match='no cache named "b"'):
        cache.create_sequence()


@pytest.mark.parametrize("dtype", DTYPES)
def test_reading_returns_what_was_written(make_rig, dtype):
    rig = make_rig(dtype=dtype, kv_heads=3, value_dim=24)
    sequence = rig.sequence(20_000)
    assert_holds(rig, sequence)
    k, v = sequence.read(start=13, stop=50)
    assert np.array_equal(k, rig.held[sequence][0][13:50])
    assert np.array_equal(v, rig.held[sequence][1][13:50])
    assert sequence.read(start=7, stop=7)[0].shape == (0, 3, 64)


def test_a_latent_is_stored_once(make_rig):
    rig = make_rig(kv_heads=1, head_dim=576, value_dim=512, value_in_key=True, dtype="bfloat16")
    before = rig.client.status().free_bytes
    sequence = rig.sequence(40_000)
    assert before - rig.client.status().free_bytes < 40_000 * 576 * 2 * 1.1
    assert sequence.read(stop=1)[1] is None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_unused_slots_and_reused_pages_have_no_effect(make_rig, dtype, representation):
    rig = make_rig(dtype=dtype, representation=representation, head_dim=72)
    poison = np.full((6000, 2, 72), np.nan, dtype)
    with rig.sequence() as previous:
        rig.append(previous, poison, poison)
    short, long = rig.sequence(4), rig.sequence(1101)
    rig.append(long, poison[:900], poison[:900])
    rig.truncate(long, 1101)
    rig.step([short, long], [1, 2], selection=SPARSE)
    rig.step([short, long], [3, 1], selection=DENSE)


def test_a_fork_takes_no_memory_until_it_writes(make_rig):
    rig = make_rig()
    parent = rig.sequence(3000)
    pages = rig.client.status().pages_in_use
    forks = [rig.fork(parent), rig.fork(parent, 1000)]
    assert rig.client.status().pages_in_use == pages
    rig.step([parent, *forks], [30, 20, 100], selection=SPARSE)
    parent.release()
    for fork in forks:
        assert_holds(rig, fork)
    forks[0].release()
    assert rig.client.status().pages_in_use == -(-1100 // 64) + 1100 // 64 + 2


def test_forks_append_from_different_threads(make_rig):
    rig = make_rig()
    parent = rig.sequence(1000 + 7)
    sides = [parent, *(rig.fork(parent) for _ in range(3))]

    def grow(side, k, v):
        for i in range(len(k)):
            rig.append(side, k[i : i + 1], v[i : i + 1])

    with ThreadPoolExecutor(4) as threads:
        for done in [threads.submit(grow, side, *rig.kv(90)) for side in sides]:
            done.result()
    for side in sides:
        assert_holds(rig, side)
    rig.step(sides, selection=SPARSE)


def test_clients_with_different_caches_run_side_by_side(make_rig):
    rigs = [
        make_rig(),
        make_rig(heads_per_kv=3),
        make_rig(dtype="float16", head_dim=32),
        make_rig(),
    ]

    def decode(rig):
        sequences = [rig.sequence(9000), rig.sequence(100)]
        return [rig.step(sequences, selection=SPARSE).output.shape[0] for _ in range(8)]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(decode, rigs)) == [[2] * 8] * 4


def test_a_window_frees_old_pages(make_rig):
    rig = make_rig(window=300, rollback=50)
    sequence = rig.sequence()
    for _ in range(12):
        rig.append(sequence, *rig.kv(500))
        assert rig.client.status().pages_in_use <= 2 * ((300 + 50 + 128) // 64 + 1) + 2
    with pytest.raises(winnow.FailedPreconditionError, match="freed the tokens before 5632"):
        sequence.read(start=5000)
    with pytest.raises(winnow.FailedPreconditionError, match="freed the tokens before 5632"):
        rig.attend([sequence], rig.q(1), positions=[5700])
    with pytest.raises(winnow.FailedPreconditionError, match="must be 0 or at least 5932"):
        sequence.truncate(5900)
    rig.truncate(sequence, 5950)
    rig.step([sequence, rig.fork(sequence, 5932)], [80, 1], selection=SPARSE)
    rig.truncate(sequence, 0)
    rig.step([sequence], [70])


@pytest.mark.parametrize("seed", range(3))
def test_random_operations_match_a_trivial_model(make_rig, seed):
    rig = make_rig(head_dim=16, block_size=16 << seed, representation=REPRESENTATIONS[seed])
    random = np.random.default_rng(seed)
    live = [rig.sequence()]
    for _ in range(150):
        sequence = live[random.integers(len(live))]
        cut = int(random.integers(len(rig.held[sequence][0]) + 1))
        match random.choice(["append", "append", "step", "fork", "truncate", "release"]):
            case "append":
                rig.append(sequence, *rig.kv(random.choice([1, 15, 64, 700, 2100])))
            case "step":
                rig.step(live[:5], selection=Selection(budget=400))
            case "fork":
                live.append(rig.fork(sequence, random.choice([cut, None])))
            case "truncate":
                rig.truncate(sequence, cut)
            case "release" if len(live) > 1:
                assert_holds(rig, sequence)
                sequence.release()
                live.remove(sequence)
    for sequence in live:
        assert_holds(rig, sequence)
    rig.cache.release(live)
    assert rig.client.status().pages_in_use == 0


def test_the_last_pages_of_a_pool_past_four_gigabytes(start_server):
    with winnow.connect(start_server(memory="4.5GiB").address) as client:
        rig = Rig(client, dtype="bfloat16")
        early, q = rig.sequence(3000), rig.q(1)

        # Pages of 2 MiB fill the pool from its start, and one token claims each.
        filler = Rig(client, kv_heads=4, head_dim=512, block_size=128)
        filler.cache.append(filler.cache.create_sequences(2200), 0, *filler.kv(2200))
        status = client.status()
        assert status.total_bytes - status.free_bytes > 2**32

        # The next pages lie behind the filler's, more than 4 GiB into the pool.
        other = Rig(client, dtype="bfloat16", kv_heads=4)
        late = other.sequence()
        other.append(late, *(x.repeat(2, 1) for x in rig.held[early]))
        twice = q.reshape(1, 2, 2, 64).repeat(2, 1).reshape(1, 8, 64)
        for selection in (DENSE, SPARSE):
            first = rig.attend([early], q, selection=selection)
            last = other.attend([late], twice, selection=selection)
            assert np.array_equal(first.blocks, last.blocks[:, ::2])
