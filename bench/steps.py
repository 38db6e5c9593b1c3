"""Times Winnow's steps, and checks them."""

import statistics
import time
from collections import defaultdict
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

import winnow
from layer import Layer
from peers import capture, cold_seconds
from report import STAGES
from winnow import paged
from workload import BUDGET, Workload, check

GROUP = 64
ROUNDS = 3

# By a word in the names of their kernels.
_WORDS = ("Begin", "ScoreSpans", "Select", "Weigh", "Attention<", "Finish")
_STAGES = dict(zip(_WORDS, STAGES, strict=True))


class Steps:
    """Steps of `tokens` tokens per sequence, as replays of one CUDA graph.

    Unless they are `fixed` at their contexts, sequences go on from there, staggered. A round of 64
    steps then completes groups of sketches as often as decoding does.
    """

    def __init__(
        self, layer: Layer, tokens: int = 1, fixed: bool = False, **selection: Any
    ) -> None:
        self._layer, self._work, self._tokens = layer, layer.work, tokens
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
        self._plan = layer.plan(self._round[0], tokens, self._selection)
        self._check(self._round[0])
        self._graph = capture(self._step)

    def seconds(self) -> float:
        """The mean over a round, in the median round."""
        return statistics.median(
            statistics.mean(map(self._replay, self._round)) for _ in range(ROUNDS)
        )

    def host_seconds(self) -> float:
        """What an eager call takes of its thread. Bursts are short, so that no queue fills."""

        def burst(calls: int = 32) -> float:
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                self._step()
            return (time.perf_counter() - start) / calls

        return statistics.median(burst() for _ in range(101))

    def stages(self) -> dict[str, float]:
        """Kernels overlap, so each is charged from the end of the previous one to its own end."""
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
            for ends in self._round:
                self._replay(ends)
        times: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(self._round))
        step, previous = -1, 0.0
        events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
        for event in sorted(events, key=lambda event: event.time_range.end):
            if stage := next((_STAGES[word] for word in _STAGES if word in event.name), None):
                if stage == "begin":
                    step, previous = step + 1, event.time_range.start
                times[stage][step] += (event.time_range.end - previous) / 1e6
                previous = event.time_range.end
        return {stage: statistics.median(seconds) for stage, seconds in times.items()}

    def _new_tokens(self, ends: list[int]) -> list[torch.Tensor]:
        return [
            torch.cat([one[end - self._tokens : end] for one, end in zip(x, ends, strict=True)])
            for x in (self._work.k, self._work.v)
        ]

    def _step(self, return_blocks: bool = False) -> Any:
        heads = self._work.heads
        return paged.step(
            self._plan,
            self._layer.pages,
            self._q,
            self._k,
            None if heads.latent else self._v,
            scale=heads.scale,
            return_blocks=return_blocks,
        )

    def _replay(self, ends: list[int]) -> float:
        self._layer.plan(ends, self._tokens, self._selection, out=self._plan)
        for x, new in zip((self._k, self._v), self._new_tokens(ends), strict=True):
            x.copy_(new)
        return cold_seconds(self._graph)

    def _check(self, ends: list[int]) -> None:
        tokens = self._tokens
        output, blocks = self._step(return_blocks=True)
        for i, end in enumerate(ends):
            for token in {0, tokens // 2, tokens - 1}:
                row, seen = i * tokens + token, end - tokens + token + 1
                selected = blocks[row] if not self._selection.dense and seen > BUDGET else None
                expected = self._work.attention(i, seen, self._q[row], selected)
                check("Winnow's step", output[row], expected)


def sparse_bytes(work: Workload) -> float:
    """What a step cannot avoid reading."""
    heads = work.heads
    return sum(
        min(n, BUDGET) * heads.token_bytes + (n > BUDGET) * n * heads.sketch_bytes
        for n in work.contexts
    )
