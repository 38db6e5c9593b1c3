"""Draining, and what operators' commands do."""

import json
import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import winnow
from harness import Rig, eventually, probe


def health(server):
    """Liveness and readiness, on which both ports agree."""
    with grpc.insecure_channel(server.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        replies = [check(health_pb2.HealthCheckRequest(service=name)) for name in ("liveness", "")]
    serving = [reply.status == reply.SERVING for reply in replies]
    assert serving == [probe(server, path) == 200 for path in ("livez", "readyz")]
    return serving


def test_sigterm_serves_live_sequences_until_they_end(start, shared_memory):
    server = start()
    rig = Rig(winnow.connect(server.address, shared_memory=shared_memory))
    sequence = rig.sequence(100)
    assert health(server) == [True, True]
    server.process.terminate()
    eventually(lambda: rig.client.status().draining)
    assert health(server) == [True, False]
    with pytest.raises(winnow.UnavailableError, match="is draining"):
        rig.sequence()
    with pytest.raises(winnow.FailedPreconditionError, match="shutting down"):
        rig.client.drain(undo=True)
    fork = rig.fork(sequence)
    sequence.release()
    rig.step([fork])
    assert fork.draining
    assert winnow.connect(server.address, shared_memory=shared_memory).status().sequences == 1
    fork.release()
    assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    ("timeout", "second"), [(1, None), (300, signal.SIGTERM), (300, signal.SIGINT)]
)
def test_a_timeout_or_another_signal_ends_the_drain(start, timeout, second):
    server = start(drain_timeout=timeout)
    sequence = Rig(winnow.connect(server.address, retry_for=0)).sequence(100)
    server.process.terminate()
    eventually(lambda: "draining 1 sequences" in server.log())
    if second:
        server.process.send_signal(second)
    assert server.process.wait(30) == 0
    with pytest.raises(winnow.NodeLostError):
        sequence.length()


def test_a_condition_that_is_unknown_or_empty_evicts_nothing(start):
    server = start()
    rig = Rig(winnow.connect(server.address))
    sequence = rig.sequence(10)
    assert rig.client.evict([], cache=rig.cache.name) == 0
    # A filter with a tenant, and with a field 15 that only a later protocol could have.
    request = bytes([0x0A, 11, 0x12, 7, *b"default", 15 << 3, 1])
    with grpc.insecure_channel(server.address) as channel:
        evict = channel.unary_unary("/winnow.v1.AdminService/EvictSequences")
        with pytest.raises(grpc.RpcError, match="field 15, which this server does not know"):
            evict(request)
    assert sequence.length() == 10


def test_the_commands(start, tokens, command, tmp_path, monkeypatch):
    servers = [start(tokens=tokens) for _ in range(2)]
    one, both = servers[0].address, ",".join(server.address for server in servers)
    (tmp_path / "admin").write_bytes(b"\xef\xbb\xbf" + b"o" * 16 + b"\r\n")
    monkeypatch.setenv("WINNOW_SERVER", both)
    assert command("status").stderr == "winnow: this server needs a bearer token\n"
    monkeypatch.setenv("WINNOW_TOKEN_FILE", str(tmp_path / "admin"))

    ads = Rig(winnow.connect(both, token="a" * 16))
    short, long = ads.sequence(10), ads.sequence(200)
    books = winnow.connect(one, token="b" * 16)
    odd = books.cache("\x1b[2J\n", layers=1, kv_heads=1, head_dim=8).create_sequence(reserve=64)
    listed = json.loads(command("sequences", "--json").stdout)
    assert [(s["tenant"], s["tokens"], s["reserved"], s["node"]) for s in listed] == [
        ("ads", 200, 0, long.node),
        ("ads", 10, 0, short.node),
        ("books", 0, 64, one),
    ]
    assert r"\x1b[2J\n" in command("sequences", "--tenant=books").stdout
    assert len(command("sequences", "--limit=1").stdout.splitlines()) == 3

    assert "filter is empty" in command("evict").stderr
    assert command("evict", "--tenant=ads", "--idle=1000").stdout == "evicted 0\n"
    assert command("evict", listed[0]["id"]).stdout == "evicted 1\n"
    with pytest.raises(winnow.SequenceLostError):
        long.length()
    ads.step([short])

    assert "must have only the one to drain" in command("drain").stderr
    assert "are left after 0.5 seconds" in command("drain", f"--server={one}", "--wait=0.5").stderr
    assert health(servers[0]) == [True, False]
    odd.release()
    short.release()
    servers[1].stop()
    status = command("status")
    assert [line.split("|")[2].strip() for line in status.stdout.splitlines()[2:]] == [
        "draining",
        "lost",
    ]
    assert status.returncode == 1
    assert command("drain", f"--server={one}", "--undo").stdout == "serving, with 0 sequences\n"
    assert health(servers[0]) == [True, True]


def test_drain_waits_for_allocated_pages_too(start, command):
    server = start()
    client = winnow.connect(server.address)
    pages = client.allocate_pages(1, kv_heads=1, head_dim=8, channel_scales=None)
    drain = "drain", f"--server={server.address}", "--wait=0.5"
    assert "bytes of pages are left" in command(*drain).stderr
    del pages
    assert command(*drain).stdout == "draining, with 0 sequences\n"


def test_serve_and_version(command):
    version = command("--version").stdout.split()[1]
    assert version in command("serve", "--version").stdout
    assert "--lane_size" in command("serve", "--help").stdout
