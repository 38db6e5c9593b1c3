"""Times a decoder's token with each kind of attention. docs/performance.md has the method."""

import gc
import statistics
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import Annotated

import torch
import typer
from torch import Tensor

import linked_server
import peers
import report
import winnow
from attentions import (
    Attention,
    Cudnn,
    FlashInfer,
    NoAttention,
    Winnow,
    WinnowOnServer,
    cudnn_prompt,
    winnow_prompt,
)
from decoder import LAYERS, VOCABULARY, Attend, Decoder
from report import Row
from winnow import paged
from workload import (
    BUDGET,
    DRAFTS,
    GQA,
    SPARE_TOKENS,
    K,
    attention_over,
    check,
    describe_shape,
    normal,
)

# As many as a page holds, so that every sequence enters a new page and completes a sketch.
TOKENS_PER_ROUND = 64
ROUNDS = 3


def token_seconds(decoder: Decoder, attention: Attention) -> float:
    """The mean over a round, in the median round. The whole token is one CUDA graph."""
    tokens = torch.randint(VOCABULARY, (attention.batch * attention.tokens,), device="cuda")
    behind = torch.arange(attention.tokens, 0, -1, dtype=torch.int32, device="cuda")
    last_layer: list[Tensor] = []

    def attend(layer: int, q: Tensor, kv: Tensor) -> Tensor:
        last_layer[:] = q, kv, attention(layer, q, kv)
        return last_layer[-1]

    def token() -> None:
        attention.begin_token()
        positions = (attention.lengths[:, None] - behind).flatten()
        tokens.copy_(decoder.next_tokens(tokens, positions, attend))
        if not torch.cuda.is_current_stream_capturing():
            attention.after_replay()

    def replay() -> float:
        attention.before_replay()
        seconds = peers.graph_seconds(graph)
        attention.after_replay()
        return seconds

    attention.before_replay()
    graph = peers.capture(token)
    rounds = [statistics.mean(replay() for _ in range(TOKENS_PER_ROUND)) for _ in range(ROUNDS)]

    if not isinstance(attention, NoAttention):
        (q, kv, output), name = last_layer, type(attention).__name__
        k, v = cached = attention.seen(LAYERS - 1)
        check(f"{name}'s append", cached[:, -1], kv[-1].float())
        expected = attention_over(k, v, q[-1], GQA.scale, attention.read(LAYERS - 1, q))
        check(name, output[-1].reshape(expected.shape), expected)
    return statistics.median(rounds)


@torch.no_grad()
def measure(decoder: Decoder, make: Callable[[], Attention]) -> float:
    seconds = token_seconds(decoder, make())
    gc.collect()
    torch.cuda.empty_cache()
    return seconds


@cache
def _decoder() -> Decoder:
    return Decoder()


def _dense_seconds(batch: int, context: int) -> dict[str, float | None]:
    time = partial(measure, _decoder())
    return {
        "FlashInfer": peers.flashinfer and time(partial(FlashInfer, batch, context)),
        "cuDNN": min(time(partial(Cudnn, batch, context, grouped)) for grouped in (False, True)),
    }


def model() -> Iterator[Row]:
    """A whole model's token"""
    time = partial(measure, _decoder())
    for batch, context in [(1, 2), (1, 32), (1, 128), (4, 128), (6, 128), (16, 32)]:
        shape = batch, context * K
        dense = _dense_seconds(*shape)
        ours = time(partial(Winnow, *shape, winnow.Selection(budget=BUDGET)))
        yield {
            "batch × context": describe_shape(*shape),
            "no attention": time(partial(NoAttention, *shape)),
            **dense,
            "Winnow, dense": time(partial(Winnow, *shape, winnow.DENSE)),
            "Winnow": ours,
            "speed-up": peers.fastest(*dense.values()) / ours,
            "budget 1,024": time(partial(Winnow, *shape, winnow.Selection(budget=K))),
        }


def _seconds_on(address: str, batch: int, context: int, shared_memory: bool) -> float:
    selection = winnow.Selection(budget=BUDGET)
    with winnow.connect(address, shared_memory=shared_memory, timeout=30) as client:
        return measure(_decoder(), partial(WinnowOnServer, batch, context, selection, client))


def server() -> Iterator[Row]:
    """Pages on a server. One in this process stands in for one on a second GPU"""
    for shape in [(1, 128 * K), (4, 128 * K), (16, 32 * K)]:
        batch, context = shape
        dense = peers.fastest(*_dense_seconds(*shape).values())
        token_bytes = LAYERS * GQA.kv * (4 * GQA.dim + paged.sketch_bytes(GQA.dim) // 64 + 1)
        pool_bytes = batch * (context + SPARE_TOKENS) * token_bytes + 2**28
        with linked_server.serving(pool_bytes) as address:
            times = {
                "shared memory": _seconds_on(address, *shape, shared_memory=True),
                "TCP": _seconds_on(address, *shape, shared_memory=False),
            }
        with winnow.LocalServer(device="cuda", memory=pool_bytes) as other:
            times["two processes"] = _seconds_on(other.address, *shape, shared_memory=True)
        yield {
            "batch × context": describe_shape(*shape),
            "dense": dense,
            **times,
            **{f"speed-up, {name}": dense / seconds for name, seconds in times.items()},
        }


def verified(accepted: float) -> Iterator[Row]:
    """Verified decoding: a round's measured time, over the tokens that `--accepted` would give"""
    time = partial(measure, _decoder())
    for shape in [(4, 128 * K), (16, 32 * K)]:
        dense = peers.fastest(*_dense_seconds(*shape).values())
        draft = time(partial(Winnow, *shape, winnow.Selection(budget=BUDGET)))
        exact = time(partial(Winnow, *shape, winnow.DENSE, DRAFTS + 1))
        per_token = (DRAFTS * draft + exact) / (1 + DRAFTS * accepted)
        yield {
            "batch × context": describe_shape(*shape),
            "dense": dense,
            "a draft": draft,
            "the exact pass": exact,
            "accepted, as given": f"{accepted:.1%}",
            "per token": per_token,
            "speed-up": dense / per_token,
        }


@torch.no_grad()
def prompt_seconds(decoder: Decoder, context: int, attend: Attend) -> float:
    tokens = torch.randint(VOCABULARY, (context,), device="cuda")
    start = perf_counter()
    decoder.next_tokens(
        tokens, torch.arange(context, device="cuda"), attend, slice(-1, None)
    ).item()
    return perf_counter() - start


def first_token() -> Iterator[Row]:
    """The time to the first token, with exact attention"""
    decoder = _decoder()
    for context in (32 * K, 128 * K):
        row: Row = {"context": f"{context // K}K"}
        prompt_seconds(decoder, context, lambda layer, q, kv: q)  # It compiles.
        row["no attention"] = prompt_seconds(decoder, context, lambda layer, q, kv: q)
        for name, make in {"cuDNN": cudnn_prompt, "Winnow": winnow_prompt}.items():
            attend = make(context)
            attend(
                0, normal(context, GQA.q, GQA.dim), normal(context, 2, GQA.kv, GQA.dim)
            ).sum().item()
            row[name] = prompt_seconds(decoder, context, attend)
        yield row | {"speed-up": row["cuDNN"] / row["Winnow"]}


def main(
    only: report.Only = None,
    accepted: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="The share of drafts that `winnow evaluate` reports."),
    ] = None,
    output: report.Output = Path("benchmarks"),
) -> None:
    """Time a decoder of Llama 3.1 8B's shape. It needs 130 GB on the GPU."""
    cases: dict[str, Callable[[], Iterator[Row]]] = {
        "model": model,
        "server": server,
        "first_token": first_token,
    }
    if accepted is not None:
        cases["verified"] = partial(verified, accepted)
    report.run(
        {name: cases[name] for name in report.choose(only, list(cases))},
        output / "model",
        unit="ms",
    )


if __name__ == "__main__":
    typer.run(main)
