"""Times one layer's decode step on the GPU: Winnow's, through a server, against cuDNN's.

Winnow's time is the server's own, from a CUDA event before a step's first kernel to one after its
last. Steps rotate through enough layers that none finds its data in the L2 cache.
"""

import json
import math
import random
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import winnow
from winnow.commands.shared import table

Q_HEADS, KV_HEADS, DIM, BLOCK = 32, 8, 128, 16
# Twice round, so that the steps that complete a group of sketches are counted in their proportion.
SPARSE_STEPS = 128
DENSE_STEPS = 20
TOLERANCE = 1e-2


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def check(name: str, output: torch.Tensor, expected: torch.Tensor) -> None:
    error = float((output.float() - expected).norm() / expected.norm())
    if not error <= TOLERANCE:
        raise SystemExit(f"{name} is wrong: its relative error is {error}")


def reference(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, blocks: torch.Tensor | None = None
) -> torch.Tensor:
    """In float32. q is [batch, q_heads, dim], and k and v are [batch, kv_heads, tokens, dim]."""
    outputs = []
    for i, heads in enumerate(q.float().view(len(q), KV_HEADS, -1, DIM)):
        logits = heads @ k[i].float().mT / math.sqrt(DIM)
        if blocks is not None:
            block_of_token = torch.arange(k.shape[2], device="cuda") // BLOCK
            read = torch.stack([torch.isin(block_of_token, row) for row in blocks[i]])
            logits.masked_fill_(~read[:, None], -math.inf)
        outputs.append((logits.softmax(-1) @ v[i].float()).view(Q_HEADS, DIM))
    return torch.stack(outputs)


def replay_seconds(work: Callable[[], object]) -> float:
    """The median time of a graph's replays, each after the L2 cache was filled with other data."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    other = torch.ones(2**26, device="cuda")
    times: list[float] = []
    for _ in range(DENSE_STEPS):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        other.sum()
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) / 1e3)
    return statistics.median(times)


def time_cudnn(k: torch.Tensor, v: torch.Tensor) -> float:
    """The faster of two ways to say GQA: as heads, and with each group as a run of queries."""
    q = normal(len(k), Q_HEADS, DIM)

    def time(shaped: torch.Tensor) -> float:
        def attend() -> torch.Tensor:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return scaled_dot_product_attention(shaped, k, v, enable_gqa=True)

        check("cuDNN", attend().reshape(q.shape), reference(q, k, v))
        return replay_seconds(attend)

    return min(time(q[:, :, None]), time(q.view(len(q), KV_HEADS, -1, DIM)))


def load(cache: winnow.Cache, k: torch.Tensor, v: torch.Tensor) -> list[winnow.Sequence]:
    """Gives every layer these tokens. The sequences' pages end up interleaved, in random order."""
    sequences = cache.create_sequences(len(k))
    for start in range(0, k.shape[2], 256):
        order = random.sample(range(len(k)), len(k))
        keys, values = (
            x[order, :, start : start + 256].transpose(1, 2).flatten(0, 1).cpu() for x in (k, v)
        )
        for layer in range(cache.spec.layers):
            cache.append(
                [sequences[i] for i in order], layer, keys, values, lengths=len(keys) // len(k)
            )
    return sequences


def measure(batch: int, context: int) -> dict[str, Any]:
    k, v = normal(batch, KV_HEADS, context, DIM), normal(batch, KV_HEADS, context, DIM)
    sketch_bytes = batch * KV_HEADS * context * 19
    layers = 1 + math.ceil(2 * torch.cuda.get_device_properties().L2_cache_size / sketch_bytes)
    memory = int(layers * 2.2 * k.nbytes) + 2**28
    with (
        winnow.LocalServer(device="cuda:0", memory=memory) as server,
        winnow.connect(server.address) as client,
    ):
        cache = client.cache("bench", layers=layers, kv_heads=KV_HEADS, head_dim=DIM)
        sequences = load(cache, k, v)

        q, new_k, new_v = normal(batch, Q_HEADS, DIM), *normal(2, batch, KV_HEADS, DIM)
        sparse = cache.step(sequences, 0, q, new_k, new_v, return_blocks=True)
        dense = cache.attend(sequences, 0, q, selection=winnow.DENSE)
        grown = [torch.cat([x, new[:, :, None]], 2) for x, new in [(k, new_k), (v, new_v)]]
        check("The sparse step", sparse.output, reference(q, grown[0], grown[1], sparse.blocks))
        check("The dense step", dense.output, reference(q, grown[0], grown[1]))
        del grown

        def mean_seconds(steps: int, selection: winnow.Selection | None) -> float:
            inputs = normal(steps, batch, Q_HEADS + 2 * KV_HEADS, DIM).cpu()
            return statistics.mean(
                cache.step(
                    sequences,
                    i % layers,
                    *x.split([Q_HEADS, KV_HEADS, KV_HEADS], 1),
                    selection=selection,
                ).compute_seconds
                for i, x in enumerate(inputs)
            )

        mean_seconds(64 * layers, None)  # Loads every kernel.
        return {
            "batch": batch,
            "context": context,
            "sparse_seconds": mean_seconds(SPARSE_STEPS * layers, None),
            "sparse_bytes": sparse.bytes_read,
            "dense_seconds": mean_seconds(DENSE_STEPS, winnow.DENSE),
            "cudnn_seconds": time_cudnn(k, v),
        }


def main(
    shape: Annotated[
        list[str] | None, typer.Option(help="BATCHxCONTEXT, such as 8x128K. May be repeated.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="Also write the results here, as JSON.")
    ] = None,
) -> None:
    """Time a decode step of 32 query heads, 8 KV heads, dim 128, bfloat16, default selection."""
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU. `./dev demo` times the CPU back end.")
    torch.manual_seed(0)
    random.seed(0)
    results = []
    rows = [["batch × context", "cuDNN", "Winnow, dense", "Winnow, sparse", "speed-up"]]
    for text in shape or ["8x128K"]:
        if not (match := re.fullmatch(r"(\d+) *[x×] *(\d+) *([km]?)", text.strip().lower())):
            raise typer.BadParameter(f"--shape is {text!r}, and must be like 8x128K")
        result = measure(int(match[1]), int(match[2]) * 1024 ** " km".index(match[3] or " "))
        results.append(result)
        times = [result[f"{name}_seconds"] for name in ("cudnn", "dense", "sparse")]
        rows.append([text, *(f"{t * 1e6:,.1f} µs" for t in times), f"{times[0] / times[2]:.1f}×"])
    card = torch.cuda.get_device_name()
    print(f"{card}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    print(table(rows))
    if output:
        output.write_text(json.dumps({"card": card, "results": results}, indent=2) + "\n")


if __name__ == "__main__":
    typer.run(main)
