"""Times Winnow's steps, and checks them."""

import statistics
import time
from collections import defaultdict
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

import winnow
from layer import Layers
from peers import capture, cold_seconds
from report import STAGES
from winnow import paged
from workload import BUDGET, Workload, check, read_in

GROUP = 64
ROUNDS = 3


class Steps:
    """Steps of `tokens` tokens per sequence, as replays of one CUDA graph of all layers.

    Unless they are `fixed` at their contexts, sequences go on from there, staggered. A round of 64
    steps then completes groups of sketches as often as decoding does.
    """

    def __init__(
        self, layers: Layers, tokens: int = 1, fixed: bool = False, **selection: Any
    ) -> None:
        self._layers, self._work, self._tokens = layers, layers.work, tokens
        self._selection = winnow.Selection(**selection)
        contexts = self._work.contexts
        self._round = [
            [n + i * GROUP // len(contexts) + step * tokens for i, n in enumerate(contexts)]
            for step in range(1, GROUP + 1)
        ]
        if fixed:
            self._round = [contexts] * 8
        self._q = self._work.q(tokens).flatten(0, 1)
        self._k, self._v = self._new_tokens(self._round[0])
        self._plan = layers.plan(self._round[0], tokens, self._selection)
        self._check(self._round[0])
        self._graph = capture(lambda: list(map(self._step, range(self._work.layers))))

    def seconds(self) -> float:
        """Of one layer: the mean over a round, in the median round."""
        return statistics.median(
            statistics.mean(map(self._replay, self._round)) for _ in range(ROUNDS)
        )

    def host_seconds(self) -> float:
        """What an eager call takes of its thread. Bursts are short, so that no queue fills."""

        def burst(calls: int = 32) -> float:
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                self._step(0)
            return (time.perf_counter() - start) / calls

        return statistics.median(burst() for _ in range(101))

    def stages(self) -> dict[str, float]:
        """Kernels overlap, so each is charged from the end of the previous one to its own end."""
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
            for ends in self._round:
                self._replay(ends)
        times: dict[str, float] = defaultdict(float)
        previous = None
        events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
        for event in sorted(events, key=lambda event: event.time_range.end):
            stage = next((stage for word, stage in STAGES.items() if word in event.name), None)
            if stage is not None:
                microseconds = event.time_range.end - (previous or event.time_range.start)
                times[stage] += microseconds / 1e6 / len(self._round) / self._work.layers
            previous = event.time_range.end if stage is not None else None
        return times

    def _new_tokens(self, ends: list[int]) -> list[torch.Tensor]:
        return [
            torch.cat([one[end - self._tokens : end] for one, end in zip(x, ends, strict=True)])
            for x in (self._work.k, self._work.v)
        ]

    def _step(self, layer: int, **options: bool) -> Any:
        heads = self._work.heads
        return paged.step(
            self._plan,
            self._layers.pages[layer],
            self._q,
            self._k,
            None if heads.latent else self._v,
            scale=heads.scale,
            layer=layer,
            **options,
        )

    def _replay(self, ends: list[int]) -> float:
        self._layers.plan(ends, self._tokens, self._selection, out=self._plan)
        for x, new in zip((self._k, self._v), self._new_tokens(ends), strict=True):
            x.copy_(new)
        return cold_seconds(self._graph) / self._work.layers

    def _check(self, ends: list[int]) -> None:
        tokens, selection, layer = self._tokens, self._selection, self._work.layers - 1
        if selection.dense or max(ends) <= (selection.budget or BUDGET):
            output, lists = self._step(layer), None
        elif selection.method == "blocks":
            output, blocks = self._step(layer, return_blocks=True)
            lists = read_in(blocks)
        else:
            output, *lists = self._step(layer, return_tokens=True)
        for i, end in enumerate(ends):
            for token in {0, tokens // 2, tokens - 1}:
                row, seen = i * tokens + token, end - tokens + token + 1
                selects = seen > (selection.budget or BUDGET)
                read = (lists[0][row], lists[1][row]) if lists and selects else None
                expected = self._work.attention(i, seen, self._q[row], read)
                check("Winnow's step", output[row], expected)


def sparse_bytes(work: Workload) -> float:
    """What a step cannot avoid reading."""
    heads = work.heads
    return sum(
        min(n, BUDGET) * heads.token_bytes + (n > BUDGET) * n * heads.sketch_bytes
        for n in work.contexts
    )
