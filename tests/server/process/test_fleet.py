"""One client, and three servers."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import winnow
from harness import Rig, eventually

SPARSE = winnow.Selection(budget=256)


@pytest.fixture
def servers(start):
    return {server.address: server for server in (start() for _ in range(3))}


@pytest.fixture
def rig(servers):
    with winnow.connect(list(servers), retry_for=0.2, keepalive=1) as client:
        yield Rig(client)


def kill(server):
    server.process.kill()
    server.process.wait()


def test_a_sequence_goes_where_most_is_free_and_its_forks_stay(rig):
    a, b, c = (rig.sequence(tokens) for tokens in (3000, 100, 2000))
    assert len({a.node, b.node, c.node}) == 3
    assert rig.sequence(5000).node == b.node
    assert rig.sequence().node == c.node
    assert [fork.node for fork in rig.cache.fork([b, a, b])] == [b.node, a.node, b.node]
    assert rig.cache.sequence(c.handle).node == c.node
    assert rig.cache.describe().sequences == rig.client.caches()[0].sequences == 8
    assert rig.client.status().total_bytes == 3 * 2**26


def test_many_are_spread_and_made_all_or_none(rig):
    made = rig.cache.create_sequences(6, reserve=20_000)
    assert list(Counter(one.node for one in made).values()) == [2, 2, 2]
    with pytest.raises(winnow.ResourceExhaustedError):
        rig.cache.create_sequences(4, reserve=12_000)
    assert rig.client.status().sequences == 6


def test_a_node_that_refuses_is_passed_over(start):
    small, large = start(), start(memory="128MiB", max_sequences=1)
    cache = Rig(winnow.connect([large.address, small.address])).cache
    assert [cache.create_sequence().node for _ in range(2)] == [large.address, small.address]


def test_a_batch_spans_nodes(servers, shared_memory, method):
    rig = Rig(winnow.connect(list(servers), shared_memory=shared_memory), method=method)
    batch = [rig.sequence(tokens) for tokens in (900, 40, 3000, 500, 0)]
    assert len({one.node for one in batch}) == 3
    lengths = [2, 1, 0, 3, 1]
    rig.step(batch, lengths, selection=[SPARSE, None, None, winnow.DENSE, None])
    q = rig.q(14)[::2]
    rig.attend(batch, q, lengths, positions=[5, 800, 7, 400, 3, 9, 0], selection=SPARSE)

    # Each item's share is what it would get alone.
    scores = rig.cache.score(batch[:3], 0, q[:3], selection=SPARSE)
    blocks = np.arange(6).reshape(3, 2, 1) % 3
    named = rig.cache.submit.attend(batch[:3], 0, q[:3], blocks=blocks).result()
    mass = rig.cache.attend(batch[:3], 0, q[:3], selection=SPARSE, return_mass=True)
    read = 0
    for i, one in enumerate(batch[:3]):
        own = rig.cache.score(one, 0, q[i : i + 1], selection=SPARSE)
        width = own.scores.shape[-1]
        assert scores.scores[i, :, :width].tolist() == own.scores[0].tolist()
        assert (scores.scores[i, :, width:] == -np.inf).all()
        assert scores.counts[i] == own.counts[0]
        alone = rig.cache.attend(one, 0, q[i : i + 1], blocks=blocks[i : i + 1])
        np.testing.assert_allclose(named.output[i], alone.output[0], atol=1e-5)
        alone = rig.cache.attend(one, 0, q[i : i + 1], selection=SPARSE, return_mass=True)
        np.testing.assert_allclose(mass.mass[i], alone.mass[0], atol=1e-5)
        read += alone.bytes_read
    assert mass.bytes_read == read

    rig.cache.truncate(batch, 0)
    k, v = rig.kv(20_000)
    rig.cache.append(batch, 0, k, v, lengths=[4000] * 5)  # In parts.
    assert all((one.read()[1] == v[4000 * i :][:4000]).all() for i, one in enumerate(batch))


def test_errors_count_items_as_the_caller_does(rig):
    batch = [rig.sequence(10) for _ in range(6)]
    k, v = rig.kv(6)
    with pytest.raises(winnow.InvalidArgumentError, match=r"v has shape \[5, 2, 64\]"):
        rig.cache.append(batch, 0, k, v[:5])
    with pytest.raises(winnow.InvalidArgumentError, match=r"^item 4: layer is 1") as error:
        rig.cache.append(batch, [0, 0, 0, 0, 1, 0], k, v)
    elsewhere = tuple(i for i, one in enumerate(batch) if one.node != batch[4].node)
    assert (error.value.items, error.value.landed) == ((4,), elsewhere)
    assert [one.length() for one in batch] == [10 + (i in elsewhere) for i in range(6)]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "silent"])
def test_a_lost_node_fails_only_its_sequences(servers, rig, how):
    batch = [rig.sequence(300) for _ in range(6)]
    lost = batch[0].node
    spared = [one for one in batch if one.node != lost]
    servers[lost].process.send_signal(how)
    try:
        with pytest.raises(winnow.NodeLostError, match=lost) as error:
            rig.step(batch)
        assert error.value.items == tuple(i for i, one in enumerate(batch) if one.node == lost)
        assert [batch[i] for i in error.value.landed] == spared
        rig.cache.truncate(spared, 300)
        rig.step(spared)
        assert lost not in {one.node for one in rig.cache.create_sequences(4)}
        assert [node.address for node in rig.client.nodes() if node.status is None] == [lost]
        assert rig.client.ops.softmax(np.ones(2)).tolist() == [0.5, 0.5]
    finally:
        kill(servers[lost])


def test_a_restarted_node_is_used_again(start, servers, rig):
    old = rig.sequence(10)
    kill(servers[old.node])
    assert rig.sequence(10).node != old.node
    start(listen=old.node, memory="128MiB")
    eventually(lambda: rig.sequence().node == old.node)
    with pytest.raises(winnow.SequenceLostError, match="restarted"):
        old.length()


def test_a_draining_node_is_avoided_and_reported(servers, rig):
    batch = [rig.sequence(300) for _ in range(3)]
    batch[1].reserve(1000)
    leaving = batch[1].node
    servers[leaving].process.terminate()
    eventually(lambda: rig.step(batch) and batch[1].draining)
    assert [one.draining for one in batch] == [False, True, False]
    assert [node.address for node in rig.client.nodes() if node.status.draining] == [leaving]
    assert leaving not in {one.node for one in rig.cache.create_sequences(4)}
    batch[1].move(rig.client)
    assert servers[leaving].process.wait(30) == 0
    assert (batch[1].draining, batch[1].describe().reserved) == (False, 1000)
    rig.step(batch)

    for address in set(servers) - {leaving}:
        winnow.connect(address).drain()
    with pytest.raises(winnow.UnavailableError, match="every node is draining or lost"):
        rig.sequence()


def test_a_name_stands_for_its_addresses_as_they_change(start, tmp_path):
    port = start().address.split(":")[1]
    for host in ("127.0.0.2", "127.0.0.3"):
        start(listen=f"{host}:{port}")
    program = f"""
import os, time, winnow

def publish(*numbers):
    with open(os.environ["NSS_WRAPPER_HOSTS"], "w") as hosts:
        hosts.writelines(f"127.0.0.{{n}} winnow.test\\n" for n in numbers)
    os.utime(hosts.name, (0, sum(numbers) + len(numbers)))  # A change is noticed by this.

publish(1, 2)
client = winnow.connect("winnow.test:{port}")
cache = client.cache("c", layers=1, kv_heads=1, head_dim=8)
old = cache.create_sequences(2)
publish(3)
while len(client.nodes()) > 1:
    time.sleep(0.1)
print(*sorted(one.node for one in [*old, cache.create_sequence()] if one.length() == 0))
"""
    names = {"LD_PRELOAD": "libnss_wrapper.so", "NSS_WRAPPER_HOSTS": str(tmp_path / "hosts")}
    output = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | names, text=True, timeout=60
    )
    assert output.split() == [f"127.0.0.{n}:{port}" for n in (1, 2, 3)]


@pytest.mark.parametrize("order", [1, -1], ids=["the prefix first", "the prefix last"])
def test_forks_that_move_go_on_sharing_their_pages(servers, rig, order):
    """A node holds three copies of the prefix."""
    family = [rig.sequence(20_000)]
    for length in (20_000, 20_000, 19_000, 20_000):
        family.append(rig.fork(family[0], length))
        rig.append(family[-1], *rig.kv(300))
    rig.truncate(family[-1], 18_000)
    rig.append(family[-1], *rig.kv(2500))
    pages, leaving = rig.client.status().pages_in_use, family[0].node
    winnow.connect(leaving).drain()
    for sequence in family[::order]:
        sequence.move(rig.client)
    assert len({one.node for one in family} - {leaving}) == 1
    assert rig.client.status().pages_in_use <= pages + 10
    for sequence in family:
        assert all(map(np.array_equal, sequence.read(), rig.held[sequence]))
    rig.step(family, selection=SPARSE)


def test_a_write_during_a_move_is_kept_or_refused(start):
    places = [winnow.connect(start().address) for _ in range(2)]
    rig = Rig(places[0], layers=2)
    k, v = rig.kv(1)

    def write_until_refused(cache, sequence):
        acknowledged = 0
        with contextlib.suppress(winnow.SequenceLostError):
            while acknowledged < 20:
                cache.append([sequence], 1, k, v)
                acknowledged += 1
                time.sleep(0.002)
        return acknowledged

    other = winnow.connect(places[0].nodes()[0].address).open_cache(rig.cache.name)
    with ThreadPoolExecutor() as pool:
        for _ in range(30):
            with rig.sequence(10) as sequence:
                writer = pool.submit(write_until_refused, other, other.sequence(sequence.handle))
                while sequence.node == places[0].nodes()[0].address:
                    with contextlib.suppress(winnow.FailedPreconditionError):
                        sequence.move(places[1])
                assert sequence.length(1) == writer.result()
    assert places[1].status().pages_in_use == 0
