"""Needles in a synthetic haystack: one layer of a model the shape of Llama 3 8B."""

import statistics
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import winnow
from winnow._arrays import BFLOAT16
from winnow.commands.shared import table

KV_HEADS, HEADS_PER_KV, DIM = 8, 4, 128
NEEDLES = 16
CHUNK = 4096
BYTES_PER_TOKEN = KV_HEADS * DIM * 5  # Keys, values and representations, with room to spare.


class Haystack:
    """Random keys and values, among which each question has one key of ordinary size that fits."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self._random = np.random.default_rng(0)
        self._places = np.linspace(0.02 * tokens, 0.98 * tokens, NEEDLES).astype(int)
        self._keys = self._normal(NEEDLES, KV_HEADS, DIM)
        self._values = self._normal(NEEDLES, KV_HEADS, DIM)
        noise = self._normal(NEEDLES, KV_HEADS, HEADS_PER_KV, DIM)
        questions = 2 * self._keys[:, :, None] + 0.3 * noise
        self.questions = questions.reshape(NEEDLES, -1, DIM).astype(BFLOAT16)
        # Exact attention, summed as the chunks go by: [kv_heads, needles * heads_per_kv, ...].
        self._weighted = np.zeros((KV_HEADS, NEEDLES * HEADS_PER_KV, DIM))
        self._mass = np.zeros((KV_HEADS, NEEDLES * HEADS_PER_KV, 1))

    def chunk(self, start: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The keys and values from `start` on. Each chunk must be taken once."""
        count = min(CHUNK, self.tokens - start)
        k, v = self._normal(count, KV_HEADS, DIM), self._normal(count, KV_HEADS, DIM)
        here = (start <= self._places) & (self._places < start + count)
        k[self._places[here] - start] = self._keys[here]
        v[self._places[here] - start] = self._values[here]

        questions = self.questions.astype(np.float32).reshape(NEEDLES, KV_HEADS, HEADS_PER_KV, DIM)
        q = questions.swapaxes(0, 1).reshape(KV_HEADS, -1, DIM)
        weights = np.exp(q @ k.transpose(1, 2, 0) / DIM**0.5)
        self._weighted += weights @ v.swapaxes(0, 1)
        self._mass += weights.sum(2, keepdims=True)
        return k.astype(BFLOAT16), v.astype(BFLOAT16)

    def grade(self, outputs: NDArray[Any]) -> tuple[int, float]:
        """How many needles' values every head returned, and the error from exact attention."""
        answers = outputs.astype(np.float64).reshape(NEEDLES, KV_HEADS, HEADS_PER_KV, DIM)
        wanted = self._values[:, :, None]
        misses = np.linalg.norm(answers - wanted, axis=3) / np.linalg.norm(wanted, axis=3)
        exact = (
            (self._weighted / self._mass)
            .reshape(KV_HEADS, NEEDLES, HEADS_PER_KV, DIM)
            .swapaxes(0, 1)
        )
        error = np.linalg.norm(answers - exact) / np.linalg.norm(exact)
        return int((misses < 0.5).all((1, 2)).sum()), float(error)

    def _normal(self, *shape: int) -> NDArray[np.float32]:
        values = self._random.standard_normal(shape, np.float32)
        return values.astype(BFLOAT16).astype(np.float32)


def find_needles(client: winnow.Client, tokens: int, budget: int) -> None:
    """Loads a haystack, seeks each needle with dense and sparse attention, and prints a table."""
    heads = f"{KV_HEADS * HEADS_PER_KV} query heads, {KV_HEADS} KV heads"
    print(f"Winnow on {client.status().device_name}: one layer, {heads}, dim {DIM}, bfloat16")
    haystack = Haystack(tokens)
    cache = client.cache("winnow-demo", layers=1, kv_heads=KV_HEADS, head_dim=DIM)
    rows = [["attention", "needles found", "error", "bytes read", "kernels", "round trip"]]
    with cache.create_sequence() as sequence:
        with tqdm(total=tokens, desc="Loading the context", unit=" tokens") as progress:
            for start in range(0, tokens, CHUNK):
                k, v = haystack.chunk(start)
                cache.append([sequence], 0, k, v, lengths=[len(k)])
                progress.update(len(k))

        sparse = winnow.Selection(budget=budget)
        for name, selection in [("dense", winnow.DENSE), (f"sparse, {budget:,} tokens", sparse)]:
            results, seconds = [], []
            for question in haystack.questions:
                began = time.perf_counter()
                results.append(cache.attend([sequence], 0, question[None], selection=selection))
                seconds.append(time.perf_counter() - began)
            found, error = haystack.grade(np.concatenate([result.output for result in results]))
            kernels = statistics.median(result.compute_seconds for result in results)
            rows.append(
                [
                    name,
                    f"{found} of {NEEDLES}",
                    f"{error:.2%}",
                    f"{results[0].bytes_read / 1e6:,.1f} MB",
                    f"{kernels * 1e3:.3f} ms",
                    f"{statistics.median(seconds) * 1e3:.3f} ms",
                ]
            )
    print(f"\n{table(rows)}\n")
    print("The error is relative to exact attention. Bytes and times are per query.")
