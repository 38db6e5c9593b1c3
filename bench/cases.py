"""The measurements. Each yields the rows of one table, with times in seconds."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

import peers
import rig_operators
import winnow
from callers import Transport, load
from layer import Layers
from report import Row
from steps import Steps, sparse_bytes
from workload import DRAFTS, GQA, Heads, K, Workload, describe_shape


def decode() -> Iterator[Row]:
    """A sparse step against dense attention"""
    for batch, context in [(1, 32), (1, 128), (1, K), (4, 128), (16, 32), (32, 128)]:
        work = Workload([context * K] * batch)
        dense = {"FlashInfer": peers.flashinfer_decode(work), "cuDNN": peers.cudnn_decode(work)}
        layers = Layers(work)
        steps = Steps(layers)
        seconds = steps.seconds()
        yield (
            {"batch × context": describe_shape(batch, context * K)}
            | dense
            | {
                "Winnow": seconds,
                "speed-up": peers.fastest(*dense.values()) / seconds,
                "byte floor": sparse_bytes(work) / peers.read_bandwidth(),
                "budget 1,024": Steps(layers, budget=K).seconds(),
                "blocks": Steps(layers, method="blocks").seconds(),
                "stages": steps.stages(),
            }
        )
        del work, layers, steps


def mla() -> Iterator[Row]:
    """MLA at 32 × 128K"""
    for q_heads in (16, 128):
        work = Workload([128 * K] * 32, Heads(q_heads, 1, 576, 512))
        dense, layers = peers.flashinfer_decode(work), Layers(work)
        steps = Steps(layers)
        seconds = steps.seconds()
        yield {
            "heads": q_heads,
            "FlashInfer": dense,
            "Winnow": seconds,
            "speed-up": dense and dense / seconds,
            "byte floor": sparse_bytes(work) / peers.read_bandwidth(),
            "blocks": Steps(layers, method="blocks").seconds(),
            "stages": steps.stages(),
        }


def exact() -> Iterator[Row]:
    """Exact decoding"""
    work = Workload([32 * K] * 8)
    dense = {"FlashInfer": peers.flashinfer_decode(work), "cuDNN": peers.cudnn_decode(work)}
    ours = Steps(Layers(work), dense=True).seconds()
    speed_up = peers.fastest(*dense.values()) / ours
    yield {"batch × context": "8 × 32K", **dense, "Winnow": ours, "speed-up": speed_up}


def verifying() -> Iterator[Row]:
    """Exact attention for a round of verified decoding, against one token's"""
    for batch in (1, 4):
        layers = Layers(Workload([128 * K] * batch))
        one, run = (Steps(layers, tokens, dense=True).seconds() for tokens in (1, DRAFTS + 1))
        shape = describe_shape(batch, 128 * K)
        yield {
            "batch × context": shape,
            "1 token": one,
            f"{DRAFTS + 1} tokens": run,
            "ratio": run / one,
        }


def variants() -> Iterator[Row]:
    """Other steps against a plain one"""

    def row(case: str, steps: Steps, plain: float) -> Row:
        seconds = steps.seconds()
        return {
            "case": case,
            "plain": plain,
            "Winnow": seconds,
            "ratio": seconds / plain,
            "stages": steps.stages(),
        }

    work = Workload([128 * K] * 8)
    work.round_to_fp8()
    layers = Layers(work)
    plain = Steps(layers).seconds()
    yield row("8 × 128K, four speculative tokens", Steps(layers, 4), plain)
    yield row("8 × 128K, FP8 storage", Steps(Layers(work, fp8=True)), plain)
    yield row("8 × 128K, `mass=0.95`", Steps(layers, method="blocks", mass=0.95), plain)

    # Spread evenly, the same bytes are 2,048 tokens and the sketches of 4K for each sequence.
    even, uneven = Workload([4 * K] * 32), Workload([128 * K] + [2 * K] * 31)
    plain = Steps(Layers(even), fixed=True).seconds()
    yield row("128K among 31 of 2K, against 32 × 4K", Steps(Layers(uneven), fixed=True), plain)


def short() -> Iterator[Row]:
    """Short contexts"""
    for batch in (1, 8, 32):
        for context in (100, 2000, 2100, 4100):
            work = Workload([context] * batch)
            layers = Layers(work)
            dense, sparse = (Steps(layers, dense=d, fixed=True).seconds() for d in (True, False))
            yield {"batch × context": f"{batch} × {context:,}", "dense": dense, "Winnow": sparse}


def server() -> Iterator[Row]:
    """The server's kernels against the library's"""
    with winnow.LocalServer(device="cuda", memory="18GiB") as running:
        lane = Transport("Shared memory", running.address, shared_memory=True)
        for batch, context in [(1, 128 * K), (4, 128 * K), (16, 32 * K), (32, 128 * K)]:
            served = load(lane, batch, context)["kernels"]
            own = Steps(Layers(Workload([context] * batch))).seconds()
            yield {
                "batch × context": describe_shape(batch, context),
                "library": own,
                "server": served,
                "ratio": served / own,
            }


def eager() -> Iterator[Row]:
    """The host's time in an eager step from Python"""
    for batch, context in [(1, 128 * K), (16, 32 * K)]:
        layers = Layers(Workload([context] * batch))
        yield {
            "batch × context": describe_shape(batch, context),
            "dense": Steps(layers, dense=True).host_seconds(),
            "Winnow": Steps(layers).host_seconds(),
        }


def top_k() -> Iterator[Row]:
    """Top-k in float32, unsorted"""
    shapes = [
        (10, 25, 10),
        (8, 8 * K, 128),
        (256, 2 * K, 128),
        (256, 8 * K, 128),
        (64, 128 * K, 2 * K),
    ]
    for rows, length, k in shapes:
        scores = torch.randn(rows, length, device="cuda")
        numbers = torch.arange(rows + 1, dtype=torch.int32, device="cuda")
        ours = partial(
            rig_operators.top_k, offsets=numbers * length, result_offsets=numbers * k, k=k
        )
        for x in (scores, scores.round()):
            best = x.sort(descending=True, stable=True).indices[:, :k].sort().values
            if not torch.equal(ours(x).long() % length, best):
                raise SystemExit(f"Winnow's top-k is wrong at {rows} × {length}")
        seconds = peers.replay_seconds(partial(ours, scores))
        theirs = peers.flashinfer_top_k(scores, k)
        yield {
            "rows × length, k": f"{rows} × {length:,}, {k:,}",
            "`torch.topk`": peers.torch_top_k(scores, k),
            "FlashInfer": theirs,
            "Winnow": seconds,
            "speed-up": theirs and theirs / seconds,
        }


def append() -> Iterator[Row]:
    """Appending 128,000 tokens, in blocks of 128"""
    work = Workload([128_000])
    for representation in ("sketch", "mean", "min_max"):
        layers = Layers(work, representation=representation, block_size=128)
        seconds = peers.replay_seconds(layers.appender(0, 0, slice(0, 128_000)))
        floor = 2 * 128_000 * GQA.token_bytes / peers.read_bandwidth()
        yield {
            "representation": f"`{representation}`",
            "Winnow": seconds,
            "byte floor": floor,
            "of bandwidth": floor / seconds,
        }


# `eager` comes first: once the profiler has been used, every launch takes the host longer.
CASES: dict[str, Callable[[], Iterator[Row]]] = {
    case.__name__: case
    for case in (eager, decode, mla, exact, verifying, variants, short, server, append, top_k)
}
