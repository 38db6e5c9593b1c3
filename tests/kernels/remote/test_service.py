"""Allocated pages as the server's other objects: leased, counted, kept apart and safe to retry."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import winnow
from harness import ADS, BOOKS, eventually, paused, read_metrics
from relay import Relay
from stubs import Code, assert_refused, tokens
from twins import LAYER, Twins
from winnow import paged

SMALL = {"memory": "8MiB", "workspace": "16MiB"}


class RawPages:
    """Four pages, used through plain stubs."""

    def __init__(self, pb, channel, token=""):
        self.pb, self.stub = pb, pb.PagesServiceStub(channel)
        self.metadata = [("authorization", f"Bearer {token}")]
        spec = {"kv_heads": 1, "head_dim": 8, "dtype": pb.D_TYPE_FLOAT32}
        self.allocation = pb.AllocatePagesRequest(
            front_end="f", spec=spec, count=4, keep={"idempotency_key": "once"}
        )
        self.handle = self.stub.AllocatePages(self.allocation, metadata=self.metadata).handle

    def request(self, serial, x, names="qkv", **changes):
        """One token, at the start of page 2."""
        tensor = {"dtype": self.pb.D_TYPE_FLOAT32, "shape": x.shape, "data": x.tobytes()}
        plan = {"changes": [{"pages": [2]}], "lengths": [1], "query_starts": [0, 1]}
        fields = {"front_end": "f", "pages": self.handle, "plan_number": 1, "plan": plan}
        return self.pb.StepPagesRequest(
            serial=serial, **fields | dict.fromkeys(names, tensor) | changes
        )

    def send(self, request):
        return self.stub.StepPages(request, metadata=self.metadata)

    def first_value(self, serial):
        output = self.send(self.request(serial, tokens(1), "q")).result.output
        return np.frombuffer(output.data, np.float32).tolist()


@pytest.fixture
def raw(pb, start_server):
    with grpc.insecure_channel(start_server(**SMALL).address) as channel:
        yield RawPages(pb, channel)


def test_a_call_may_be_repeated_but_a_late_duplicate_writes_nothing(raw):
    first, second = raw.request(1, tokens(1, 1)), raw.request(2, tokens(1, 2))
    assert raw.send(first).result.output == raw.send(first).result.output
    raw.send(second)
    assert_refused(raw.send, first, Code.FAILED_PRECONDITION, "serial is 1, and must be at least")
    assert raw.first_value(3) == tokens(1, 2).flatten().tolist()
    assert raw.stub.AllocatePages(raw.allocation).handle == raw.handle


def test_a_plan_that_the_server_lacks_is_asked_for_and_nothing_is_done(raw):
    for plan in (None, {"base": 7, "lengths": [1], "query_starts": [0, 1]}):
        assert raw.send(raw.request(1, tokens(1), plan=plan)).plan_is_unknown
    assert not any(raw.first_value(2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"front_end": "g"}, 'front_end is "g", and must be the one that allocated'),
        ({"slot": 256}, "slot is 256, and must be from 0 to 255"),
        ({"plan_number": 0}, "plan_number is 0"),
        ({"k": None}, "k is missing"),
        ({"options": {"non_causal": True}}, "options may have none of"),
        ({"plan": {"lengths": [1]}}, "the length of query_starts is 0, and must be from 2"),
        ({"plan": {"query_starts": [0], "changes": [{}]}}, "a change's row is 0"),
        ({"plan": {"query_starts": [0], "window": 0}}, "window is 0"),
        (
            {"plan": {"lengths": [1], "query_starts": [0, 1], "changes": [{"start": -1}]}},
            "a change's start is -1",
        ),
    ],
)
def test_bad_requests(raw, changes, message):
    assert_refused(raw.send, raw.request(1, tokens(1), **changes), Code.INVALID_ARGUMENT, message)
    assert not any(raw.first_value(2))


def test_a_tenant_finds_neither_the_pages_nor_the_old_keys_of_another(
    pb, start_server, device, tmp_path
):
    (tmp_path / "tokens").write_text(f"{ADS} ads\n{BOOKS} books\n")
    server = start_server(tokens=tmp_path / "tokens", **SMALL)
    with grpc.insecure_channel(server.address) as channel:
        ads, books = RawPages(pb, channel, ADS), RawPages(pb, channel, BOOKS)
        assert_refused(books.send, ads.request(1, tokens(1)), Code.NOT_FOUND, "pages lost")

    everything = [range(200)], [200 * 64]
    with winnow.connect(server.address, token=ADS) as client:
        twins = Twins(client, device, count=200)
        plans = twins.plan(*everything, [0, 200 * 64])
        twins.run(paged.append, plans, *twins.new_tokens(200 * 64)[1:])
    with winnow.connect(server.address, token=BOOKS) as client:
        twins = Twins(client, device, count=200)
        for selection in (winnow.DENSE, None):
            plans = twins.plan(*everything, [0, 1], selection=selection)
            results = twins.run(paged.attend, plans, twins.new_tokens(1)[0], return_tokens=True)
            assert not results[0].any()


def test_pages_are_counted_renewed_and_freed(start_server, device):
    server = start_server(lease=1, **SMALL)
    with winnow.connect(server.address) as client:
        twins = Twins(client, device, layers=2)
        both = client.status().allocated_bytes
        assert 2 * 16 * 64 * 512 < both == read_metrics(server)["allocated_bytes"]
        with pytest.raises(winnow.ResourceExhaustedError, match="the pool has no room"):
            client.allocate_pages(1000, **LAYER)
        time.sleep(2)
        twins.step([[0]], [1], [0, 1])
        assert read_metrics(server)["read_bytes_total"] == 2 * 512
        del twins.remote[1]
        assert client.status().allocated_bytes == both / 2
    assert read_metrics(server)["allocated_bytes"] == 0


def test_the_pages_of_a_client_that_is_gone_are_freed(pb, start_server):
    server = start_server(lease=1, **SMALL)
    with grpc.insecure_channel(server.address) as channel:
        RawPages(pb, channel)
    assert read_metrics(server)["allocated_bytes"] > 0
    eventually(lambda: read_metrics(server)["pages"] == 0)


def test_steps_go_on_in_a_pool_that_is_full(start_server, device):
    with winnow.connect(start_server(**SMALL).address) as client:
        twins, rest = Twins(client, device), []
        while client.status().free_bytes > 0:
            rest.append(client.ops.store(np.zeros(client.status().free_bytes // 4, np.float32)))
        twins.step([range(16)], [1000], [0, 1000])


def test_a_draining_server_serves_its_pages_until_they_are_freed(start_server, device):
    server = start_server(**SMALL)
    with winnow.connect(server.address) as client:
        twins = Twins(client, device)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: client.status().draining)
        with pytest.raises(winnow.UnavailableError, match="draining"):
            client.allocate_pages(1, **LAYER)
        time.sleep(1)
        twins.step([[3]], [9], [0, 9])
    assert server.process.wait(30) == 0


def test_a_table_crosses_once_and_then_as_its_changes(server, device):
    relay = Relay(server.address)
    with winnow.connect(relay.address) as client:
        twins = Twins(client, device, count=4000, layers=2, kv_heads=1, head_dim=8)
        table, sent = np.random.default_rng(0).permutation(4000)[None], []
        for length in range(3990 * 64 - 1, 3990 * 64 + 3):
            before = relay.bytes_sent
            twins.step(table, [length], [0, 1])
            sent.append(relay.bytes_sent - before)
        assert 7000 < sent[0] < 10_000
        assert max(sent[1:]) < 1500

        relay.lose_a_reply = True
        twins.step(table[:, ::-1], [2000], [0, 20])
        assert not relay.lose_a_reply


def test_clients_share_launches(start_server, device):
    server = start_server(memory="64MiB")

    def decode(_):
        with winnow.connect(server.address) as client:
            twins = Twins(client, "cpu", count=100)
            (plan, _), tensors = twins.plan([range(100)], [6400], [0, 8]), twins.new_tokens(8)
            for _ in range(50):
                paged.step(plan, twins.remote[0], *tensors)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(decode, range(4)))
    metrics = read_metrics(server)
    assert metrics["launch_requests_sum"] > metrics["launch_requests_count"]


def test_a_stalled_or_killed_server_is_an_error_and_a_stalled_one_recovers(
    start_server, device, shared_memory
):
    server = start_server(**SMALL)
    options = {"timeout": 2, "retry_for": 0.2, "shared_memory": shared_memory}
    with winnow.connect(server.address, **options) as client:
        twins = Twins(client, device, layers=2)
        twins.step([[1, 2]], [100], [0, 100])
        with paused(server), pytest.raises(winnow.DeadlineExceededError):
            twins.step([[1, 2, 3]], [150], [0, 50])
        twins.step([[1, 2, 4]], [160], [0, 60])
        server.process.kill()
        server.process.wait()
        with pytest.raises(winnow.NodeLostError):
            twins.step([[1, 2, 4]], [161], [0, 1])


def test_calls_after_close_are_errors(server, device):
    with winnow.connect(server.address) as client:
        closed = Twins(client, device)
        closed.step([[0]], [1], [0, 1])
    with pytest.raises(winnow.FailedPreconditionError, match="closed"):
        closed.step([[0]], [2], [0, 1])
