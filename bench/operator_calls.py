"""Whole operator calls at their reference shapes, for wire.py."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

import winnow

Call = Callable[[], object]


def calls(ops: winnow.Operators) -> dict[str, Call]:
    q, k = torch.randn(2, 12, 8, 1024, 32)
    topk = torch.randint(1024, (12, 8, 1024, 32), dtype=torch.int32)
    stored = ops.store(q), ops.store(k), ops.pattern(topk=topk, keys=1024)
    w, x = ops.block_sparse.random((2048, 1024), 32, 1024), ops.store(torch.randn(65536, 1024))
    heads = [ops.store(one) for one in torch.randn(4, 4, 8, 4096, 64).half()]
    keys = ops.pattern(topk=torch.randint(4096, (4, 8, 4096, 82)).sort().values, keys=4096)
    return {
        "`sparse_dot_product`, arrays": lambda: ops.sparse_dot_product(q, k, topk),
        "`pattern`, of its indices": lambda: ops.pattern(topk=topk, keys=1024),
        "`sparse_dot_product`, stored": lambda: ops.sparse_dot_product(*stored, keep=True),
        "`matmul` in float32, stored": lambda: w.matmul(x, keep=True),
        "`sparse_attention_backward`, stored": lambda: ops.sparse_attention_backward(
            heads[0], heads[1], heads[2], keys, grad=heads[3], keep=True
        ),
    }


def median_seconds(call: Call) -> float:
    times = []
    for _ in range(11):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@contextmanager
def repeating(call: Call) -> Iterator[None]:
    """Makes the call over and over, in another thread."""
    done = threading.Event()

    def repeat() -> None:
        while not done.is_set():
            call()

    with ThreadPoolExecutor() as other:
        outcome = other.submit(repeat)
        try:
            yield
        finally:
            done.set()
        outcome.result()
