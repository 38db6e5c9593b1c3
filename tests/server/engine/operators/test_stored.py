"""Tensors, patterns and results that stay on the server."""

import threading
import time

import numpy as np
import pytest
import torch

import winnow
from harness import Rig, read_metrics
from operator_harness import choices, normal


def test_a_chain_crosses_the_wire_once(ops):
    q, k, v = (normal(torch.float32, 2, 3, 40, 16, salt=i) for i in range(3))
    topk = choices(0, 40, 2, 3, 5, 8)

    def chain(q, k, v, topk, **keep):
        groups, _ = ops.cluster_queries(q, None, 5, **keep)
        products = ops.clustered_sparse_dot_product(q, k, topk, groups, **keep)
        weights = ops.softmax(products, **keep)
        best = ops.top_k(weights.reshape(-1), np.arange(7) * 320, 2, **keep)
        return ops.sparse_weighted_average(weights, v, topk, groups=groups, **keep), *best

    kept = chain(*map(ops.store, (q, k, v, topk)), keep=True)
    assert repr(kept[0]) == "StoredTensor(shape=(2, 3, 40, 16), dtype='float32')"
    for one, other in zip(kept, chain(q, k, v, topk), strict=True):
        assert torch.equal(one.read(), other)


@pytest.mark.parametrize("dtype", ["bfloat16", ">f8", "int16", "int64", "uint8", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 3), (7, 3), (3, 1_500_001)], ids=str)
def test_what_is_stored_is_read_back(ops, dtype, shape):
    array = np.random.default_rng(0).integers(0, 100, shape).astype(dtype).T
    assert np.array_equal(ops.store(array), array)


def test_one_pattern_serves_every_operator(ops):
    q, k = (normal(torch.float64, 1, 2, 6, 4, salt=i) for i in range(2))
    topk = choices(0, 6, 1, 2, 6, 3)
    expected = ops.sparse_weighted_average(
        ops.softmax(ops.sparse_dot_product(q, k, topk) / 2), k, topk
    )
    fixed = ops.pattern(topk=topk, keys=6)
    offsets = (3 * torch.arange(7)).expand(1, 2, -1)
    csr = ops.pattern(offsets=offsets, columns=topk.flatten(2), keys=6)
    for pattern in (fixed, csr):
        result = ops.sparse_attention(q, k, k, pattern, return_probabilities=True)
        torch.testing.assert_close(result.output, expected)
        average = ops.sparse_weighted_average(result.probabilities, k, pattern)
        torch.testing.assert_close(average, expected)


def test_what_is_dropped_or_released_returns_at_once(client):
    ops, x = client.ops, np.ones(2**18, np.float32)
    stored = ops.store(x)
    view = stored.reshape(2, -1)
    del stored
    assert view.read().shape == (2, 2**17)
    assert client.status().pages_in_use == 1
    del view
    assert client.status().pages_in_use == 0
    with ops.store(x) as stored:
        pass
    with pytest.raises(winnow.NotFoundError, match="x is lost: it was released"):
        ops.softmax(stored)


def test_leases_last_as_long_as_their_client(start_server):
    server = start_server(lease="400ms", memory="64MiB")
    with winnow.connect(server.address) as observer:
        with winnow.connect(server.address) as client:
            ops = client.ops
            held = [ops.store([1.0]), ops.pattern(topk=[[0]], keys=1)]
            held.append(ops.block_sparse.random((32, 32)))
            adopted = observer.ops.block_sparse.adopt(held[2].handle)
            assert np.array_equal(adopted.values(), held[2].values())
            del adopted
            time.sleep(1.2)
            assert read_metrics(server)["stored"] == 3
        deadline = time.monotonic() + 20
        while observer.status().pages_in_use > 0 and time.monotonic() < deadline:
            time.sleep(0.05)
        assert observer.status().pages_in_use == 0


def test_a_full_pool_refuses_and_loses_nothing(start_server):
    with winnow.connect(start_server(memory="8MiB").address) as client:
        w = client.ops.block_sparse.random((1024, 1280))
        values, free = w.values(), client.status().free_bytes
        for refused in (
            lambda: w.set_values(2 * values),
            lambda: client.ops.softmax(np.ones(2**19, np.float32)),
            lambda: client.ops.pattern(topk=[[0]], keys=2**30),
            lambda: client.ops.block_sparse.zeros((2**24, 2**24)),
        ):
            with pytest.raises(winnow.ResourceExhaustedError, match="--memory"):
                refused()
        assert client.status().free_bytes == free
        assert np.array_equal(w.values(), values)
        # A loop's garbage never fills it.
        for _ in range(20):
            client.ops.store(np.ones(2**19, np.float32))


def every_operator(ops):
    q, k = (normal(torch.float32, 2, 3, 200, 64, salt=i) for i in range(2))
    topk, w = choices(0, 200, 2, 3, 200, 64), ops.block_sparse.random((256, 64), 32, 9)
    pattern = ops.pattern(topk=topk, keys=200)
    yield ops.sparse_dot_product(q, k, topk)
    yield from ops.sparse_weighted_average_backward(q, k, topk, q)
    yield ops.sparse_attention(q, k, k, pattern).output
    yield ops.sparse_dot_product(q.half(), k.half(), topk)
    in_order = ops.pattern(topk=topk.sort().values, keys=200)
    yield ops.sparse_attention(q.half(), k.half(), k.half(), in_order).output
    yield from ops.sparse_attention_backward(q, k, k, pattern, grad=q)
    yield from (ops.softmax(q, causal=True), ops.softmax_backward(q, k, causal=True))
    yield from ops.cluster_queries(q, [200, 90], 50, 2)
    yield ops.block_means(q, choices(0, 2, 30))
    for order in (True, False):
        yield from ops.top_k(q.flatten(), [3, 90, 20_000, 20_000, 50_000, 76_000], 99, sorted=order)
    yield from (w.matmul(q), w.matmul(w.matmul(q[0, 0, :3]), transpose=False))
    yield w.sampled_product(w.matmul(q), q)


def test_slices_of_any_size_give_the_same_results(start_server, ops):
    server = start_server(slice="1MiB", memory="256MiB")
    with winnow.connect(server.address) as client:
        rig, done, steps = Rig(client), threading.Event(), []
        sequence = rig.sequence(10)

        def decode():
            q = rig.q(1)
            while not done.is_set():
                steps.append(rig.cache.attend([sequence], 0, q))

        thread = threading.Thread(target=decode)
        thread.start()
        try:
            sliced = list(every_operator(client.ops))
        finally:
            done.set()
            thread.join()
    assert all(map(torch.equal, sliced, every_operator(ops)))
    metrics = read_metrics(server)
    assert metrics["compute_seconds_count"] - len(steps) > 500
    assert metrics['requests_total{code="OK",method="SparseAttention"}'] == 2
