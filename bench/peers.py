"""The kernels that Winnow is compared with. Each is checked, and timed from a cold cache."""

import functools
import importlib.util
import math
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from workload import BLOCK, Workload, check

flashinfer: Any = importlib.util.find_spec("flashinfer") and importlib.import_module("flashinfer")


def capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """It first runs once, to compile and to load what it needs."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def graph_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    graph.replay()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop) / 1e3)


@functools.cache
def _other_memory() -> torch.Tensor:
    return torch.ones(2**28, device="cuda")


def cold_seconds(graph: torch.cuda.CUDAGraph) -> float:
    """Of a replay after 1 GiB of other memory was read."""
    _other_memory().sum()
    return graph_seconds(graph)


def replay_seconds(work: Callable[[], object], repeats: int = 31) -> float:
    """The median of a graph's cold replays."""
    graph = capture(work)
    return statistics.median(cold_seconds(graph) for _ in range(repeats))


@functools.cache
def timing_overhead() -> float:
    """What `replay_seconds` gives for a kernel that does next to nothing."""
    return replay_seconds(torch.empty(1, device="cuda").zero_)


@functools.cache
def read_bandwidth() -> float:
    """Bytes per second, as PyTorch sums 4 GiB."""
    data = torch.randn(2**30, device="cuda")
    return data.nbytes / replay_seconds(data.sum)


def _checked_seconds(
    name: str,
    work: Workload,
    q: torch.Tensor,
    attend: Callable[..., torch.Tensor],
    *cache: torch.Tensor,
) -> float:
    """Of `attend(*cache)` in one layer, among layers that each have a copy of the cache."""
    output = attend(*cache).reshape(*q.shape[:3], -1)
    check(name, output[-1, -1], work.attention(len(q) - 1, work.contexts[-1], q[-1, -1]))
    caches = [cache, *([x.clone() for x in cache] for _ in range(work.layers - 1))]
    return replay_seconds(lambda: [attend(*one) for one in caches]) / work.layers


def _by_head(work: Workload) -> list[torch.Tensor]:
    """k and v as [batch, kv_heads, tokens, dim]."""
    return [
        x.unflatten(0, (len(work.k), -1))[:, : work.contexts[0]].transpose(1, 2).contiguous()
        for x in (work.keys, work.values)
    ]


def cudnn_decode(work: Workload) -> float:
    """The faster of two ways to say GQA: as heads, and with a KV head's queries as a run."""
    q, (k, v) = work.q(), _by_head(work)

    def seconds(shaped: torch.Tensor) -> float:
        attend = functools.partial(scaled_dot_product_attention, shaped, enable_gqa=True)
        return _checked_seconds("cuDNN", work, q, attend, k, v)

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        grouped = q.view(len(q), work.heads.kv, -1, work.heads.dim)
        return min(seconds(q.transpose(1, 2)), seconds(grouped))


def cudnn_prefill(work: Workload, q: torch.Tensor) -> float:
    """For the context's last queries. PyTorch can ask it for a causal mask only if they are all of
    them, so otherwise they see every key."""
    causal = len(q) == work.contexts[0]
    heads, (k, v) = q[None].transpose(1, 2), _by_head(work)

    def attend() -> torch.Tensor:
        return scaled_dot_product_attention(heads, k, v, is_causal=causal, enable_gqa=True)

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        check("cuDNN", attend()[0, :, -1], work.attention(0, work.contexts[0], q[-1]))
        return replay_seconds(attend, repeats=5)


def flashinfer_decode(work: Workload) -> float | None:
    """Over shuffled pages. MLA gets pages of 64 tokens, as it usually does."""
    if flashinfer is None:
        return None
    heads, batch, q = work.heads, len(work.k), work.q()
    page = 64 if heads.latent else BLOCK
    pages = work.contexts[0] // page
    table = torch.cat([torch.randperm(pages) + i * len(work.k[0]) // page for i in range(batch)])
    table = table.to("cuda", torch.int32)
    numbers = torch.arange(batch + 1, dtype=torch.int32, device="cuda")
    ones = torch.ones_like(numbers[1:])
    memory = torch.zeros(2**28, dtype=torch.uint8, device="cuda")
    keys, values = (x.unflatten(0, (-1, page)) for x in (work.keys, work.values))

    if heads.latent:
        widths = [heads.value_dim, heads.dim - heads.value_dim]
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(memory, backend="fa3")
        tables = (numbers, numbers * pages, table, ones * work.contexts[0])
        wrapper.plan(*tables, heads.q, *widths, page, False, heads.scale, q.dtype, q.dtype)
        parts = [part.contiguous() for x in (q[:, 0], keys[:, :, 0]) for part in x.split(widths, 2)]
        attend = functools.partial(wrapper.run, *parts[:2])
        return _checked_seconds("FlashInfer", work, q, attend, *parts[2:])
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(memory, use_tensor_cores=True)
    shape = (heads.q, heads.kv, heads.dim, page)
    wrapper.plan(numbers * pages, table, ones * page, *shape, q_data_type=q.dtype)
    return _checked_seconds(
        "FlashInfer", work, q, lambda *cache: wrapper.run(q[:, 0], cache), keys, values
    )


def flashinfer_top_k(scores: torch.Tensor, k: int) -> float | None:
    if flashinfer is None:
        return None
    values = flashinfer.top_k(scores, k)[0]
    check("FlashInfer's top-k", values.sort(descending=True).values, scores.topk(k).values)
    return replay_seconds(lambda: flashinfer.top_k(scores, k))


def torch_top_k(scores: torch.Tensor, k: int) -> float:
    return replay_seconds(lambda: scores.topk(k, sorted=False))


def fastest(*seconds: float | None) -> float:
    return min(x or math.inf for x in seconds)
