"""Leases, lost replies and restarts."""

import contextlib
import subprocess
import sys
import threading

import pytest

import winnow
from harness import Rig, eventually, read_metrics
from relay import Relay
from stubs import busy_streams


def test_a_lease_lasts_while_its_holder_does(make_rig):
    rig = make_rig()
    held = rig.cache.create_sequence(lease=2)
    dropped = rig.cache.create_sequence(lease=2.5).handle
    assert held.describe().lease_seconds == held.fork().describe().lease_seconds == 2
    eventually(lambda: rig.cache.describe().sequences == 1)
    held.renew()
    with pytest.raises(winnow.SequenceLostError, match="its lease ended"):
        rig.cache.sequence(dropped)


def test_a_killed_clients_sequences_tensors_and_matrices_return(start_server):
    server = start_server(memory="64MiB", lease=2)
    program = f"""
import numpy, os, winnow
client = winnow.connect({server.address!r})
cache = client.cache("c", layers=1, kv_heads=1, head_dim=8, dtype="float32")
x = numpy.ones((100, 1, 8), "float32")
cache.append(cache.create_sequence(), 0, x, x, lengths=100)
held = client.ops.store(x), client.ops.block_sparse.random((64, 64), 16, 4)
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    assert read_metrics(server)["stored"] == 2
    eventually(lambda: read_metrics(server)["pages"] == 0)
    assert (read_metrics(server)["stored"], read_metrics(server)["sequences"]) == (0, 0)


def test_two_holders_cannot_overwrite_each_other(server, make_rig):
    rig = make_rig()
    mine = rig.sequence(10)
    with winnow.connect(server.address) as other:
        cache = other.open_cache(rig.cache.name)
        theirs = cache.sequence(mine.handle + "\r\n")
        rig.step([mine])
        with pytest.raises(winnow.FailedPreconditionError, match="position is 10"):
            cache.append([theirs], 0, *rig.kv(1))
        assert theirs.length() == 11
        cache.append([theirs], 0, *rig.kv(1))
    assert mine.length() == 12


def test_an_old_handle_after_a_restart(start_server, tmp_path):
    flags = {"listen": f"unix:{tmp_path}/s", "memory": "64MiB"}
    first = start_server(**flags)
    with winnow.connect(first.address, retry_for=0.5) as client:
        rig = Rig(client)
        old = rig.sequence(10)
        first.process.kill()
        first.process.wait()
        with pytest.raises(winnow.UnavailableError, match="cannot reach"):
            client.status()

        start_server(**flags)

        def reachable():
            with contextlib.suppress(winnow.UnavailableError):
                return client.status()

        eventually(reachable)
        with pytest.raises(winnow.SequenceLostError, match="before this one restarted"):
            rig.step([old])
        fresh = Rig(client)
        fresh.step([fresh.sequence(10)])
        with pytest.raises(winnow.SequenceLostError):
            old.read()


def test_the_client_retries_after_a_lost_reply(server, client):
    relay = Relay(server.address)
    with relay.listener, winnow.connect(relay.address) as through:
        rig = Rig(through)
        sequence = rig.sequence(100)
        relay.lose_a_reply = True
        rig.step([sequence])
        assert not relay.lose_a_reply
        assert sequence.length() == 101


@pytest.mark.parametrize("gets_room", [True, False])
def test_a_write_that_landed_is_never_reported_as_refused(start_server, gets_room):
    server = start_server(memory="64MiB", max_streams=2)
    relay, crowd = Relay(server.address), contextlib.ExitStack()

    def fill_the_server():
        relay.on_connect = lambda: None
        eventually(lambda: read_metrics(server)["streams"] == 0)
        crowd.enter_context(busy_streams(server, 2))
        if gets_room:
            threading.Timer(0.3, crowd.close).start()

    with (
        relay.listener,
        winnow.connect(relay.address, retry_for=20 if gets_room else 0.3) as client,
    ):
        rig = Rig(client)
        sequence = rig.sequence(100)
        relay.lose_a_reply, relay.on_connect = True, fill_the_server
        if gets_room:
            rig.step([sequence])
        else:
            with crowd, pytest.raises(winnow.UnavailableError, match="may have taken effect"):
                rig.step([sequence])
            eventually(lambda: read_metrics(server)["streams"] == 0)
        assert sequence.length() == 101
