"""Past each limit, a refusal names it and changes nothing."""

import re

import grpc
import numpy as np
import pytest

import winnow
from harness import ROOT, Rig, eventually, memory, read_metrics
from stubs import Code, Wire, assert_refused, busy_streams, tokens


def past(limit, flag):
    return pytest.raises(winnow.WinnowError, match=re.escape(f" {limit} (--{flag})"))


def test_counts(start):
    server = start(max_caches=1, max_sequences=3, max_batch=2, max_stored=2)
    client = winnow.connect(server.address)
    cache = Rig(client).cache
    with past(1, "max_caches"):
        Rig(client)
    with past(2, "max_batch"):
        cache.create_sequences(3)
    a, b = cache.create_sequences(2)
    with past(2, "max_batch"):
        cache.fork([a, a, b])
    for make in (lambda: cache.create_sequences(2), lambda: cache.fork([a, b])):
        with past(3, "max_sequences"):
            make()
    assert a.fork().length() == 0
    stored = [client.ops.store(np.ones(0)) for _ in range(2)]
    with past(2, "max_stored"):
        client.ops.softmax(np.ones(1), keep=True)
    stored.pop()
    assert client.ops.softmax(np.ones(1), keep=True).shape == (1,)


def test_a_retry_is_not_counted_twice(start, pb):
    with grpc.insecure_channel(start(max_sequences=2).address) as channel:
        create = Wire(pb, channel).caches.CreateSequences
        request = pb.CreateSequencesRequest(cache="raw", count=1, idempotency_key=b"k")
        first = create(request)
        pb.AdminServiceStub(channel).Drain(pb.DrainRequest())
        assert create(request) == first


def test_tensors(start, shared_memory):
    server = start(max_tensor_rank=3, max_tensor_size="1MiB", memory="1GiB")
    client = winnow.connect(server.address, shared_memory=shared_memory)
    rig = Rig(client)
    with past(3, "max_tensor_rank"):
        client.ops.softmax(np.ones((1, 1, 1, 1)))
    sequence = rig.sequence(2048)
    before = memory(server, "VmHWM")
    large = np.ones((2**19, 2, 64), "float32")
    for call in (
        lambda: rig.append(sequence, *rig.kv(2049)),
        lambda: rig.append(sequence, large, large),
        lambda: client.ops.softmax(large),
    ):
        with past(2**20, "max_tensor_size"):
            call()
    assert memory(server, "VmHWM") - before < large.nbytes / 4
    assert sequence.length() == 2048


def test_messages(start, pb):
    server = start(max_message_size="4MiB")
    with grpc.insecure_channel(server.address) as channel:
        wire = Wire(pb, channel)
        assert_refused(
            wire.attention.Step, wire.step(tokens(2**16), 0, 1), Code.RESOURCE_EXHAUSTED, str(2**22)
        )
        assert wire.lengths() == [0, 0]
    # A session's tensors come in pieces.
    x = np.ones(2**21, "float32")
    assert winnow.connect(server.address).ops.softmax(x).sum() == pytest.approx(1)


def test_streams(start):
    server = start(max_streams=2)
    with busy_streams(server, 2), past(2, "max_streams"):
        winnow.connect(server.address)
    eventually(lambda: read_metrics(server)["streams"] == 0)
    assert winnow.connect(server.address).status().sequences == 0


@pytest.mark.parametrize(
    ("host", "flag"), [(False, "max_tenant_memory"), (True, "max_tenant_host_memory")]
)
def test_a_tenant_cannot_take_the_others_room(start, tmp_path, host, flag):
    path = tmp_path / "tokens"
    path.write_text(f"{'a' * 16} one\n{'b' * 16} one\n{'c' * 16} two")
    server = start(tokens=path, host_memory="64MiB", **{flag: "8 MiB"})
    first, same, other = (
        Rig(winnow.connect(server.address, token=x * 16), host=host) for x in "abc"
    )
    held = first.sequence(5000)
    for take in (lambda: same.sequence(5000), lambda: same.cache.create_sequence(reserve=5000)):
        with past(2**23, flag):
            take()
    if not host:
        with past(2**23, flag):
            same.client.ops.store(np.ones(2**19))
    status = same.client.status()
    assert 0 < (status.host_free_bytes if host else status.free_bytes) < 2**22
    other.step([other.sequence(5000)])
    held.release()
    same.step([same.sequence(5000)])


def test_every_flag_is_documented():
    flags = re.findall(r"ABSL_FLAG\([\w:]+, (\w+),", (ROOT / "server/main.cc").read_text())
    assert set(flags) == set(
        re.findall(r"^\| `--(\w+)`", (ROOT / "docs/server.md").read_text(), re.M)
    )
