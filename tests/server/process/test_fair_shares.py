"""One request or tenant cannot take what the others need."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import winnow
from harness import ADS, BOOKS, Rig, eventually, memory, paused, read_metrics
from stubs import Code, assert_refused, busy_streams

TINY = {"kv_heads": 1, "head_dim": 8, "dtype": "float16"}


@pytest.fixture
def cramped(start):
    """A server with 400 MiB of addresses beyond those that it starts with, and default limits."""
    flags = {"memory": "256MiB", "workspace": "16MiB"}
    limit = memory(start(**flags), "VmSize") + 400 * 2**20
    return start(wrapper=["prlimit", f"--as={limit}"], **flags)


def refused_for_overhead():
    return pytest.raises(winnow.ResourceExhaustedError, match=r"\(--max_overhead\)")


def test_forks_take_host_memory(cramped):
    cache = winnow.connect(cramped.address).cache("c", layers=8, **TINY)
    sequence, x = cache.create_sequence(), np.ones((2**19, 1, 8), "float16")
    for layer in range(8):
        cache.append(sequence, layer, x, x, lengths=len(x))
    with refused_for_overhead():
        cache.fork([sequence] * 1024)
    assert cache.describe().sequences == 1
    for _ in range(20):
        cache.release(cache.fork([sequence] * 32))


def test_replies_take_host_memory(cramped):
    ops = winnow.connect(cramped.address).ops
    matrix = ops.block_sparse.random((16384, 16384), 16, 5, dtype="float32")
    with refused_for_overhead():
        matrix.to_dense()
    assert matrix.matmul(np.ones((1, 16384), "float32")).shape == (1, 16384)


def test_sessions_take_host_memory(cramped):
    with busy_streams(cramped, 200) as taken, refused_for_overhead():
        winnow.connect(cramped.address)
    assert 10 < taken < 200
    eventually(lambda: read_metrics(cramped)["streams"] == 0)
    assert winnow.connect(cramped.address, shared_memory=True).status().sequences == 0


def test_a_tenant_is_charged_all_that_it_keeps_from_others(start, tokens):
    server = start(tokens=tokens, max_tenant_memory="16MiB")
    ads, books = (winnow.connect(server.address, token=token) for token in (ADS, BOOKS))
    held = [Rig(ads, head_dim=8 * size, value_dim=8).sequence(1) for size in range(1, 65)]
    pages = sum(2 * 64 * (8 * size + 8) * 4 + 512 for size in range(1, 65))
    assert 2**26 - read_metrics(server)["pool_free_bytes"] == pages
    assert len(held) == 64
    Rig(books).sequence(15_000)


def test_each_tenant_finds_a_stream(start, tokens):
    server = start(tokens=tokens, max_streams=8)
    with busy_streams(server, 8, ADS) as taken:
        assert taken == 6
        assert winnow.connect(server.address, token=BOOKS).status().sequences == 0


@pytest.mark.parametrize("limit", ["max_streams", "max_lanes"])
def test_an_idle_session_makes_room_and_its_client_goes_on(start, limit):
    server = start(**{limit: 1})
    rigs = []
    for _ in range(2):
        rigs.append(Rig(winnow.connect(server.address, shared_memory=limit == "max_lanes")))
        rigs[-1].sequence(100)
        time.sleep(2.2)
    rigs[0].step(list(rigs[0].held))


def test_watchers_with_no_token_crowd_out_no_call(start, tokens):
    server = start(tokens=tokens, max_streams=4)
    with grpc.insecure_channel(server.address) as channel:
        health, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
        watchers = []
        for _ in range(300):
            watcher = health.Watch(request)
            if watcher.is_active() and serving(watcher):
                watchers.append(watcher)
        assert len(watchers) == 96
        assert health.Check(request).status == health_pb2.HealthCheckResponse.SERVING
        assert winnow.connect(server.address, token=ADS, shared_memory=True).status().caches == 0


def serving(watcher):
    with contextlib.suppress(grpc.RpcError):
        return next(watcher).status == health_pb2.HealthCheckResponse.SERVING
    return False


def test_a_large_message_with_no_token_is_not_received(start, tokens):
    server = start(tokens=tokens)
    before = memory(server, "VmHWM")
    with grpc.insecure_channel(server.address) as channel:
        step = channel.unary_unary("/winnow.v1.AttentionService/Step")
        assert_refused(step, bytes(2**28), Code.UNAUTHENTICATED, "needs a bearer token")
    assert memory(server, "VmHWM") - before < 2**25


class LongRequest:
    """Dense steps of many forks, with too few tokens each to look lengthy."""

    def __init__(self, client, forks=48):
        self.rig = Rig(client, heads_per_kv=8)
        self.batch = self.rig.cache.fork([self.rig.sequence(16_384)] * forks)
        self.arrays = self.rig.q(16 * forks), *self.rig.kv(16 * forks)

    def step(self):
        self.rig.cache.step(self.batch, 0, *self.arrays, lengths=16, selection=winnow.DENSE)


def test_a_costly_step_runs_in_slices_between_those_of_others(start):
    server = start(slice="4MiB", launch_timeout=30)
    long, short = (
        LongRequest(winnow.connect(server.address), 8),
        Rig(winnow.connect(server.address)),
    )
    sequence, steps = short.sequence(10), 0
    with ThreadPoolExecutor() as pool:
        running = pool.submit(long.step)
        while not running.done():
            short.cache.step([sequence], 0, short.q(1), *short.kv(1))
            steps += 1
        running.result()
    metrics = read_metrics(server)
    assert metrics["compute_seconds_count"] - steps > 60
    assert steps > 30


def test_a_huge_row_runs_in_slices(start):
    server = start(slice="4MiB")
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 1, 128), np.float32)
    offsets, columns = np.array([[[0, 2**21]]]), np.zeros((1, 1, 2**21), np.int32)
    result = winnow.connect(server.address).ops.sparse_attention(q, k, v, offsets, columns)
    np.testing.assert_allclose(result.output, v, rtol=1e-4)
    # It reads 2 GiB, and a launch may read 16 slices.
    assert read_metrics(server)["compute_seconds_count"] >= 32


def test_a_long_request_is_undone_when_its_caller_gives_up(start, shared_memory):
    server = start(slice="4MiB", memory="256MiB")
    client = winnow.connect(server.address)
    long = LongRequest(client, 512)
    pages, launches = client.status().pages_in_use, read_metrics(server)["compute_seconds_count"]
    hasty = winnow.connect(server.address, shared_memory=shared_memory)
    cache = hasty.open_cache(long.rig.cache.name)
    with ThreadPoolExecutor() as pool:
        step = pool.submit(
            cache.step, long.batch, 0, *long.arrays, lengths=16, selection=winnow.DENSE
        )
        eventually(lambda: read_metrics(server)["compute_seconds_count"] > launches + 2)
        hasty.close()
        with pytest.raises(winnow.FailedPreconditionError, match="closed"):
            step.result()
    assert {one.length() for one in long.batch} == {16_384}
    # Each fork keeps its own copy of the table.
    assert client.status().pages_in_use == pages + 512
    long.rig.held[long.batch[0]] = next(iter(long.rig.held.values()))
    long.rig.step(long.batch[:1])


def test_a_long_request_holds_up_neither_draining_nor_the_exit(start):
    server = start(slice="4MiB", memory="256MiB", drain_timeout=0)
    long = LongRequest(winnow.connect(server.address, retry_for=0), 512)
    launches = read_metrics(server)["compute_seconds_count"]
    with ThreadPoolExecutor() as pool:
        step = pool.submit(long.step)
        eventually(lambda: read_metrics(server)["compute_seconds_count"] > launches + 2)
        server.process.terminate()
        with pytest.raises(winnow.UnavailableError, match="shutting down"):
            step.result()
    assert server.process.wait(30) == 0


@pytest.mark.parametrize("rival", [ADS, BOOKS], ids=["its own tenant", "another"])
def test_a_full_queue_costs_nobody_a_sequence(start, tokens, rival):
    server = start(tokens=tokens, max_queue=4, lease=2, slice="4MiB")
    rig = Rig(winnow.connect(server.address, token=BOOKS))
    sequence = rig.sequence(100)
    hog = Rig(winnow.connect(server.address, token=rival), heads_per_kv=8)
    forks, q = hog.cache.fork([hog.sequence(8192)] * 6), hog.q(512)
    done, refusals = threading.Event(), itertools.count()

    def crowd(fork):
        while not done.is_set():
            try:
                hog.cache.attend(fork, 0, q, lengths=len(q), selection=winnow.DENSE)
            except winnow.ResourceExhaustedError:
                next(refusals)
                time.sleep(0.002)

    with ThreadPoolExecutor(len(forks)) as pool:
        crowding = pool.map(crowd, forks)
        time.sleep(5)
        try:
            if rival == ADS:
                rig.step([sequence])
        finally:
            done.set()
        list(crowding)
    assert next(refusals) > 100
    rig.step([sequence])


def test_no_lease_runs_while_the_server_is_paused(start):
    server = start(lease=2)
    rig = Rig(winnow.connect(server.address))
    sequence = rig.sequence(100)
    with paused(server):
        time.sleep(4.5)
    time.sleep(0.5)
    rig.step([sequence])
