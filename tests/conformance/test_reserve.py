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
