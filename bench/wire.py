"""Times steps as clients see them, and dense attention beside them. See docs/performance.md."""

import functools
import socket
import tempfile
import time
import timeit
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import typer

import operator_calls
import peers
import report
import winnow
from callers import Transport, echo, load, python_over_kernels
from report import Row
from workload import GQA, Heads, K, Workload, describe_shape

CONTEXT = 128 * K


@functools.cache
def dense(batch: int, context: int, heads: Heads = GQA) -> float | None:
    """The fastest kernel in the caller's own process."""
    work = Workload([context] * batch, heads)
    seconds = peers.flashinfer_decode(work)
    if not heads.latent:
        seconds = peers.fastest(seconds, peers.cudnn_decode(work))
    del work
    torch.cuda.empty_cache()
    return seconds


class Cases:
    """Each public method yields the rows of one table."""

    def __init__(self, tcp: str, unix: str) -> None:
        self._shared = Transport("Shared memory", tcp, shared_memory=True)
        self._tcp = Transport("TCP", tcp)
        self._unix = Transport("Unix socket", unix)
        self._load = functools.cache(load)

    def trips(self) -> Iterator[Row]:
        """Round trips at 128K"""
        for transport in (self._shared, self._tcp, self._unix):
            for batch in (1, 32):
                figures = self._load(transport, batch, CONTEXT)
                yield {
                    "transport, batch": f"{transport.name}, {batch}",
                    "p50": figures["p50"],
                    "p99": figures["p99"],
                    "kernels": figures["kernels"],
                    "local dense": (theirs := dense(batch, CONTEXT)),
                    "speed-up": theirs and theirs / figures["p50"],
                }

    def overhead(self) -> Iterator[Row]:
        """What a round trip adds to the kernels"""
        for transport in (self._shared, self._tcp, self._unix):
            for batch in (1, 32):
                ours = self._load(transport, batch, CONTEXT)["over_kernels"]
                bare = None if transport.shared_memory else echo(_free_like(transport), batch)
                yield (
                    {"transport, batch": f"{transport.name}, {batch}", "C++": ours}
                    | python_over_kernels(transport, batch, CONTEXT)
                    | {"bare echo": bare or "", "ratio": ours / bare if bare else ""}
                )

    def mla(self) -> Iterator[Row]:
        """MLA with 16 heads at 32 × 128K"""
        theirs = dense(32, CONTEXT, Heads(16, 1, 576, 512))
        for transport in (self._shared, self._tcp):
            ours = load(
                transport, 32, CONTEXT, q_heads=16, kv_heads=1, head_dim=576, latent_dim=512
            )
            yield {
                "transport": transport.name,
                "p50": ours["p50"],
                "kernels": ours["kernels"],
                "FlashInfer": theirs,
                "speed-up": theirs and theirs / ours["p50"],
            }

    def crossover(self) -> Iterator[Row]:
        """The shortest context, by doubling, at which a round trip beats local dense attention"""
        for batch in (1, 8, 32):
            row: Row = {"batch": batch}
            context = 2 * K
            for transport in (self._shared, self._tcp):
                while context < K * K and (
                    load(transport, batch, context, duration=0.3)["p50"]
                    > peers.fastest(dense(batch, context))
                ):
                    context *= 2
                row[transport.name] = f"{context // K}K" if context < K * K else "over 512K"
            yield row

    def clients(self) -> Iterator[Row]:
        """32 sequences of 128K, over shared memory"""
        whole = self._load(self._shared, 32, CONTEXT)
        for case, figures in {
            "One client, one batch": whole,
            "One client, two halves in flight": load(self._shared, 16, CONTEXT, in_flight=2),
            "32 clients at different layers": load(self._shared, 1, CONTEXT, clients=32, layers=1),
        }.items():
            yield {
                "case": case,
                "p50": figures["p50"],
                "p99": figures["p99"],
                "tokens/s": figures["tokens_per_s"],
                "ratio": figures["tokens_per_s"] / whole["tokens_per_s"],
            }

    def appends(self) -> Iterator[Row]:
        """Appending 128K tokens (512 MiB), and the p99 of 8 × 128K over the same transport"""
        for transport in (self._shared, self._tcp):
            alone = load(transport, 8, CONTEXT, duration=2)
            # In one process, each client's threads would do some of the other's work in gRPC.
            with ThreadPoolExecutor() as other:
                appender = other.submit(
                    load, transport, 1, CONTEXT, layers=1, rate=1, appender=True, duration=12
                )
                time.sleep(2.5)  # It warms up first.
                beside = load(transport, 8, CONTEXT, duration=2)
                if appender.done():
                    raise SystemExit("The appends ended before the decoding beside them did")
                appender.result()
            yield {
                "transport": transport.name,
                "GB/s": alone["append_gb_per_s"],
                "p99 alone": alone["p99"],
                "p99 beside appends": beside["p99"],
                "ratio": beside["p99"] / alone["p99"],
            }

    def operators(self) -> Iterator[Row]:
        """Operator calls, and the p99 of 8 × 128K beside a loop of them, over shared memory"""
        alone = load(self._shared, 8, CONTEXT, duration=2)["p99"]
        with winnow.connect(self._shared.address, shared_memory=True) as client:
            for name, call in operator_calls.calls(client.ops).items():
                seconds = operator_calls.median_seconds(call)
                with operator_calls.repeating(call):
                    beside = load(self._shared, 8, CONTEXT, duration=2)["p99"]
                yield {"call": name, "its time": seconds, "p99 alone": alone, "p99 beside": beside}

    def export(self) -> Iterator[Row]:
        """Saving, loading and moving 512K tokens (2 GiB), with the file in memory"""
        x = torch.randn(64 * K, 8, 128).bfloat16()
        for transport in (self._shared, self._tcp):
            connect = functools.partial(winnow.connect, shared_memory=transport.shared_memory)
            with (
                winnow.LocalServer(device="cuda", memory="3GiB") as other,
                connect(transport.address) as client,
                connect(other.address) as target,
                tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
            ):
                cache = client.cache("export", layers=8, kv_heads=8, head_dim=128)
                sequence = cache.create_sequence()
                for layer in range(8):
                    cache.append([sequence], layer, x, x, lengths=[len(x)])
                calls: dict[str, operator_calls.Call] = {
                    "save": functools.partial(sequence.save, f"{folder}/chat"),
                    "load": functools.partial(cache.load, f"{folder}/chat"),
                    "move": functools.partial(sequence.move, target),
                }
                for name, call in calls.items():
                    rate = 16 * x.nbytes / timeit.timeit(call, number=1) / 1e9
                    yield {"transport, call": f"{transport.name}, {name}", "GB/s": rate}
                client.delete_cache("export", force=True)

    def host(self) -> Iterator[Row]:
        """The host's time against the context, over shared memory"""
        figures = {n: load(self._shared, 1, n, layers=4) for n in (100 * K, K * K)}
        for context, own in figures.items():
            yield {
                "batch × context": describe_shape(1, context),
                "kernels": own["kernels"],
                "over kernels": own["over_kernels"],
                "ratio": own["over_kernels"] / figures[100 * K]["over_kernels"],
            }


def _free_like(transport: Transport) -> str:
    if transport.address.startswith("unix:"):
        return transport.address + "-echo"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def main(only: report.Only = None, output: report.Output = Path("benchmarks")) -> None:
    """Time round trips to a server on this host's GPU, of which it needs 76 GB."""
    names = report.choose(only, [name for name in vars(Cases) if not name.startswith("_")])
    with (
        tempfile.TemporaryDirectory() as folder,
        winnow.LocalServer(device="cuda", memory="18GiB") as tcp,
        winnow.LocalServer(device="cuda", memory="18GiB", listen=f"unix:{folder}/rpc") as unix,
    ):
        cases = Cases(tcp.address, unix.address)
        report.run({name: getattr(cases, name) for name in names}, output / "wire")


if __name__ == "__main__":
    typer.run(main)
