"""Times the host tier, and counts what it holds. See docs/host-tier.md."""

import math
import statistics
from collections.abc import Iterator
from contextlib import suppress
from functools import partial, update_wrapper
from pathlib import Path

import torch
import typer

import peers
import report
import winnow
from report import Row
from wire import CONTEXT, dense
from workload import BUDGET, GQA

BATCH = 8
STEPS = 64


def _declare(client: winnow.Client, host: bool) -> winnow.Cache:
    return client.cache(f"host={host}", layers=1, kv_heads=8, head_dim=128, host=host)


def _fill(cache: winnow.Cache, most: int) -> list[winnow.Sequence]:
    """As many sequences as fit. Each has its own random tokens, the same in every cache."""
    sequences = []
    with suppress(winnow.ResourceExhaustedError):
        for seed in range(most):
            random = torch.Generator("cuda").manual_seed(seed)
            k, v = torch.randn(2, CONTEXT, 8, 128, device="cuda", generator=random).bfloat16()
            sequence = cache.create_sequence()
            cache.append([sequence], 0, k, v, lengths=[CONTEXT])
            sequences.append(sequence)
    return sequences


def _step(
    cache: winnow.Cache, sequences: list[winnow.Sequence], q: torch.Tensor, tokens: bool = False
) -> winnow.Result:
    q = q[: len(sequences)].bfloat16()
    return cache.step(sequences, 0, q, q[:, :8], q[:, 8:16], return_tokens=tokens)


def capacity(client: winnow.Client) -> Iterator[Row]:
    """Sequences of 128K that are held and decoded in a pool of 1,200 MiB"""
    queries = torch.randn(STEPS, 64, 32, 128)
    results = []
    for host in (False, True):
        cache = _declare(client, host)
        sequences = _fill(cache, 64)
        # The last gives the others room to grow.
        if host:
            sequences.pop().release()
        results.append([_step(cache, sequences, q, tokens=True) for q in queries])
        yield {"keys and values": "On the host" if host else "On the GPU", "held": len(sequences)}
        client.delete_cache(cache.name, force=True)
    for plain, tiered in zip(*results, strict=True):
        count = len(plain.output)
        torch.testing.assert_close(
            plain.tokens, (tiered.tokens[:count] if tiered.tokens is not None else None)
        )
        torch.testing.assert_close(plain.output, tiered.output[:count], rtol=0.01, atol=0.002)


def speed(client: winnow.Client) -> Iterator[Row]:
    """A step of 8 × 128K, and its kernels' time"""
    cache = _declare(client, host=True)
    sequences = _fill(cache, BATCH)
    wanted = BATCH * BUDGET * GQA.token_bytes
    theirs = peers.fastest(dense(BATCH, CONTEXT))
    pinned = torch.empty(2**26, dtype=torch.uint8, pin_memory=True)
    copy = partial(torch.empty_like(pinned, device="cuda").copy_, pinned, non_blocking=True)
    link = pinned.nbytes / peers.replay_seconds(copy)

    def hit_rate(results: list[winnow.Result]) -> float:
        return 1 - statistics.mean(result.bytes_fetched for result in results) / wanted

    def drift(angle: float) -> list[winnow.Result]:
        """Steps whose queries turn by this angle each, once the hot tokens have settled."""
        q, results = torch.randn(BATCH, 32, 128), []
        for _ in range(2 * STEPS):
            q = math.cos(angle) * q + math.sin(angle) * torch.randn_like(q)
            results.append(_step(cache, sequences, q))
        return results[STEPS:]

    def cold() -> winnow.Result:
        """A fork has no hot tokens."""
        forks = cache.fork(sequences)
        result = _step(cache, forks, torch.randn(BATCH, 32, 128))
        cache.release(forks)
        return result

    low, high = 0.0, 1.0
    for _ in range(9):
        middle = (low + high) / 2
        low, high = (middle, high) if hit_rate(drift(middle)) > 0.85 else (low, middle)
    for case, results in {
        "The same query": drift(0),
        "A drifting query": drift(high),
        "No hot tokens": [cold() for _ in range(STEPS)],
    }.items():
        seconds = statistics.mean(result.compute_seconds for result in results)
        seconds += peers.timing_overhead()
        rate = (1 - hit_rate(results)) * wanted / seconds
        yield {
            "case": case,
            "hit rate": f"{max(0, hit_rate(results)):.1%}",
            "dense on the GPU": theirs,
            "Winnow": seconds,
            "speed-up": theirs / seconds,
            "GB/s": rate / 1e9,
            "of bandwidth": rate / link,
        }
    client.delete_cache(cache.name, force=True)


def main(only: report.Only = None, output: report.Output = Path("benchmarks")) -> None:
    """Measure the host tier. It pins 18 GiB."""
    cases = {case.__name__: case for case in (capacity, speed)}
    names = report.choose(only, list(cases))
    with (
        winnow.LocalServer(device="cuda", memory="1200MiB", host_memory="18GiB") as server,
        winnow.connect(server.address, shared_memory=True) as client,
    ):
        bound = {name: update_wrapper(partial(cases[name], client), cases[name]) for name in names}
        report.run(dict(bound), output / "tier")


if __name__ == "__main__":
    typer.run(main)
