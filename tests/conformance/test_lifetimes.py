"""Leases, lost replies and restarts."""

import contextlib
import socket
import subprocess
import sys
import threading
import time

import pytest

import winnow
from harness import Rig


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_lease_lasts_while_its_holder_does(make_rig):
    rig = make_rig()
    held = rig.cache.create_sequence(lease=2)
    dropped = rig.cache.create_sequence(lease=2.5).handle
    assert held.describe().lease_seconds == held.fork().describe().lease_seconds == 2
    eventually(lambda: rig.cache.describe().sequences == 1)
    held.renew()
    with pytest.raises(winnow.SequenceLostError, match="its lease ended"):
        rig.cache.sequence(dropped)


def test_a_killed_clients_pages_return(server, client):
    program = f"""
import numpy, os, winnow
client = winnow.connect({server.address!r})
cache = client.cache("c", layers=1, kv_heads=1, head_dim=8, dtype="float32")
x = numpy.ones((100, 1, 8), "float32")
cache.append(cache.create_sequence(lease=1), 0, x, x, lengths=100)
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    assert client.open_cache("c").spec.layers == 1
    eventually(lambda: client.status().pages_in_use == 0)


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


class Relay:
    """Forwards connections to a server, and on request hangs up in place of passing on a reply."""

    def __init__(self, address):
        host, port = address.split(":")
        self.target = host, int(port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.lose_a_reply = False
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self.listener.accept()[0], socket.create_connection(self.target)
                for ends in [(near, far, False), (far, near, True)]:
                    threading.Thread(target=self.pump, args=ends, daemon=True).start()

    def pump(self, source, sink, is_reply):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                # Anything shorter is HTTP/2's own chatter.
                if is_reply and len(data) > 500 and self.lose_a_reply:
                    self.lose_a_reply = False
                    break
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


def test_the_client_retries_after_a_lost_reply(server, client):
    relay = Relay(server.address)
    with relay.listener, winnow.connect(relay.address) as through:
        rig = Rig(through)
        sequence = rig.sequence(100)
        relay.lose_a_reply = True
        rig.step([sequence])
        assert not relay.lose_a_reply
        assert sequence.length() == 101
