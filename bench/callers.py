"""Round trips to a live server, from C++ and from Python. Times are in seconds."""

import json
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

import winnow
from workload import GQA, normal

BUILD = Path(__file__).parent.parent / "build"
PYTHON_STEPS = 2000


@dataclass(frozen=True)
class Transport:
    name: str
    address: str
    shared_memory: bool = False


def layers_for(batch: int) -> int:
    """Enough that a layer has left the GPU's cache when its turn comes again."""
    return -(-12 // batch)


def load(transport: Transport, batch: int, context: int, **flags: object) -> dict[str, float]:
    """One point of `winnow-load`."""
    flags = {
        "address": transport.address,
        "shared_memory": transport.shared_memory,
        "batch": batch,
        "context": context,
        "layers": layers_for(batch),
        "duration": 1,
    } | flags
    (figures,) = json.loads(_run(BUILD / "bin/winnow-load", json=True, **flags))
    return {
        name.removesuffix("_us"): value / (1e6 if name.endswith("_us") else 1)
        for name, value in figures.items()
    }


def echo(address: str, batch: int) -> float:
    """A bare gRPC round trip through the GPU, with a step's q, k and v up and its output down."""
    down = 2 * batch * GQA.q * GQA.dim
    up = down + batch * GQA.token_bytes
    return float(_run(BUILD / "bin/bench_echo", address=address, up=up, down=down)) / 1e6


def _run(program: Path, **flags: object) -> str:
    command = [str(program), *(f"--{name}={value}" for name, value in flags.items())]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def python_over_kernels(transport: Transport, batch: int, context: int) -> dict[str, float]:
    """The median of a step's time beyond its kernels', by the kind of array."""
    layers = layers_for(batch)
    with (
        winnow.connect(transport.address, shared_memory=True) as filler,
        winnow.connect(transport.address, shared_memory=transport.shared_memory) as client,
    ):
        cache = filler.cache("python", layers=layers, kv_heads=GQA.kv, head_dim=GQA.dim)
        sequences = cache.create_sequences(batch)
        keys = _normal(context, GQA.kv)
        for layer in range(layers):
            for sequence in sequences:
                cache.append(sequence, layer, keys, keys, lengths=context)
        cache = client.open_cache(cache.name)
        sequences = [cache.sequence(sequence.handle) for sequence in sequences]

        def median(arrays: list[object]) -> float:
            q, k, v = arrays
            times = []
            for step in range(PYTHON_STEPS):
                start = time.perf_counter()
                result = cache.step(sequences, step % layers, q, k, v)
                times.append(time.perf_counter() - start - result.compute_seconds)
            return statistics.median(times)

        tensors = [_normal(batch, heads) for heads in (GQA.q, GQA.kv, GQA.kv)]
        arrays = [np.from_dlpack(x.view(torch.int16)).view(ml_dtypes.bfloat16) for x in tensors]
        medians = {"NumPy": median([*arrays]), "PyTorch": median([*tensors])}
        client.delete_cache(cache.name, force=True)
    return medians


def _normal(tokens: int, heads: int) -> torch.Tensor:
    return normal(tokens, heads, GQA.dim).cpu()
