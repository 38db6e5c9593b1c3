"""Pages that are set aside, in a pool that others fill."""

import contextlib

import numpy as np
import pytest

import winnow
from harness import Rig

TRANSPORTS = ["lane"]


@pytest.fixture
def client(start_server, shared_memory):
    server = start_server(memory="32MiB", host_memory="16MiB")
    with winnow.connect(server.address, shared_memory=shared_memory) as connected:
        yield connected


def fill(rig):
    """Takes every page that a sequence of this cache could."""
    hogs = []
    for tokens in (2048, 64, 1):
        k, v = rig.kv(tokens)
        with contextlib.suppress(winnow.ResourceExhaustedError):
            while True:
                hogs.append(rig.cache.create_sequence())
                # One that slides a window would never fill the pool alone.
                for _ in range(8):
                    rig.cache.append(hogs[-1], 0, k, v, lengths=tokens)
    return hogs


@pytest.mark.parametrize(
    "spec",
    [{}, {"representation": "min_max"}, {"window": 100}, {"host": True, "hot_tokens": 256}],
    ids=str,
)
def test_reserved_writes_succeed_whatever_others_take(make_rig, spec):
    rig = make_rig(layers=2, **spec)
    sequence = rig.sequence(21)
    sequence.reserve(5000)
    hogs = fill(rig)
    with pytest.raises(winnow.ResourceExhaustedError, match="pages for a length of 100 do not fit"):
        rig.cache.create_sequence(reserve=100)
    assert rig.cache.describe().sequences == len(hogs) + 1

    rig.append(sequence, *rig.kv(4000))  # In parts.
    random = np.random.default_rng(0)
    while (length := len(rig.held[sequence][0])) < 5000:
        if random.random() < 0.3:
            rig.truncate(sequence, length - 40)
        else:
            rig.append(sequence, *rig.kv(min(5000 - length, random.integers(1, 150))))
        hogs += fill(rig)
    rig.truncate(sequence, 4990)
    fork = rig.fork(sequence)
    rig.step([sequence])
    rig.attend([fork], rig.q(1))
    rig.cache.append(sequence, 1, *rig.kv(5000), lengths=5000)
    assert (sequence.describe().reserved, fork.describe().reserved) == (5000, 0)
    rig.cache.release([sequence, fork, *hogs])
    assert rig.client.status().pages_in_use == 0


def test_a_refused_reservation_changes_nothing(client):
    cache = Rig(client, layers=4).cache
    a, b, c = cache.create_sequences(3, reserve=500)
    before = client.status()
    with pytest.raises(winnow.ResourceExhaustedError, match="item 2: the pool is full") as error:
        cache.reserve([a, b, c], [0, 2000, 2**26])
    assert error.value.items == (2,)
    with pytest.raises(winnow.InvalidArgumentError, match="length is -1, and must be from 0 to"):
        a.reserve(-1)
    assert client.status() == before
    assert [one.describe().reserved for one in (a, b, c)] == [500] * 3
    cache.reserve([a, b, c], 0)
    assert client.status().pages_in_use == 0


@pytest.mark.parametrize("length", [0, 1000, 2990])
def test_a_reservation_outlasts_a_fork_and_a_truncation(make_rig, length):
    rig = make_rig()
    sequence = rig.sequence(3000)
    sequence.reserve(5000)
    fork = rig.fork(sequence)
    hogs = fill(rig)
    rig.truncate(sequence, length)
    hogs += fill(rig)
    rig.append(sequence, *rig.kv(4999 - length))
    rig.step([sequence])
    rig.attend([fork], rig.q(1))


def test_a_truncation_that_would_break_a_reservation_is_refused(make_rig):
    rig = make_rig()
    sequence = rig.sequence(3000)
    sequence.reserve(5000)
    hogs = fill(rig)
    fork = sequence.fork()
    with pytest.raises(winnow.ResourceExhaustedError, match="pages for its reservation"):
        sequence.truncate(1000)
    fork.release()
    rig.truncate(sequence, 1000)
    hogs += fill(rig)
    rig.append(sequence, *rig.kv(4000))


def test_a_fork_reserves_only_what_it_adds(make_rig):
    rig = make_rig()
    forks = rig.cache.fork([rig.sequence(20_000)] * 8)
    rig.cache.reserve(forks, 20_500)
    assert [fork.describe().reserved for fork in forks] == [20_500] * 8


def fill_and_release_most(rig):
    """Sequences that grew side by side, of which one in 16 is left."""
    sequences = rig.cache.create_sequences(32)
    k, v = rig.kv(32 * 64)
    with contextlib.suppress(winnow.ResourceExhaustedError):
        while True:
            rig.cache.append(sequences, 0, k, v, lengths=64)
    rig.cache.release([one for i, one in enumerate(sequences) if i % 16])
    return sequences[::16]


@pytest.mark.parametrize(
    "spec",
    [{"head_dim": 8}, {"kv_heads": 3, "head_dim": 80}, {"head_dim": 32, "representation": "mean"}],
    ids=str,
)
@pytest.mark.parametrize("reserved", [False, True])
def test_free_bytes_are_there_for_any_shape(make_rig, spec, reserved):
    survivors = fill_and_release_most(make_rig())
    rig = make_rig(layers=3, **spec)
    status = rig.client.status()
    assert status.free_bytes > 0.8 * status.total_bytes
    tokens = status.free_bytes // rig.cache.describe().bytes_per_token
    sequence = rig.cache.create_sequence(reserve=tokens * reserved)
    for start in range(0, tokens, 1000):
        k, v = rig.kv(min(1000, tokens - start))
        for layer in range(3):
            rig.cache.append(sequence, layer, k, v, lengths=len(k))
    assert (sequence.length(2), survivors[0].length() > 0) == (tokens, True)
