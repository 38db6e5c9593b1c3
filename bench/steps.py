"""Times Winnow's steps, and checks them."""

import statistics
from collections import defaultdict

from torch.profiler import ProfilerActivity, profile

from report import STAGES
from rig import Layer
from workload import BUDGET, Workload, check

GROUP = 64
ROUNDS = 3

# By a word in the names of their kernels.
_WORDS = ("MoveTokens", "Round", "ScoreSpans", "Select", "Weigh", "Attention<", "Merge")
_STAGES = dict(zip(_WORDS, STAGES, strict=True))


class Steps:
    """Steps of `tokens` tokens per sequence.

    Unless they are `fixed` at their contexts, sequences go on from there, staggered. A round of 64
    steps then completes groups of sketches as often as decoding does.
    """

    def __init__(
        self,
        work: Workload,
        layer: Layer,
        tokens: int = 1,
        dense: bool = False,
        fixed: bool = False,
        mass: float = 0,
    ) -> None:
        self._work, self._layer, self._q = work, layer, work.q(tokens)
        self._dense, self._mass = dense, mass
        batch = len(work.contexts)
        self._round = [
            [n + i * GROUP // batch + step * tokens for i, n in enumerate(work.contexts)]
            for step in range(1, GROUP + 1)
        ]
        if fixed:
            self._round = [work.contexts] * 8

    def seconds(self) -> float:
        """The mean over a round, in the median round."""
        self._step(self._round[0])
        self._check(self._round[0])
        return statistics.median(
            statistics.mean(map(self._step, self._round)) for _ in range(ROUNDS)
        )

    def stages(self) -> dict[str, float]:
        """Kernels overlap, so each is charged from the end of the previous one to its own end."""
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
            for ends in self._round:
                self._step(ends)
        times, previous = defaultdict(list), 0.0
        events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
        for event in sorted(events, key=lambda event: event.time_range.end):
            if stage := next((_STAGES[word] for word in _STAGES if word in event.name), None):
                start, end = event.time_range.start, event.time_range.end
                times[stage].append((end - (start if stage == "append" else previous)) / 1e6)
                previous = end
        return {stage: statistics.median(seconds) for stage, seconds in times.items()}

    def _step(self, ends: list[int]) -> float:
        return self._layer.step(ends, self._q, self._dense, self._mass)

    def _check(self, ends: list[int]) -> None:
        tokens = self._q.shape[1]
        for i, end in enumerate(ends):
            for token in {0, tokens // 2, tokens - 1}:
                seen = end - tokens + token + 1
                blocks = None
                if not self._dense and seen > BUDGET:
                    blocks = self._layer.blocks[i, token]
                expected = self._work.attention(i, seen, self._q[i, token], blocks)
                check("Winnow's step", self._layer.output[i, token], expected)


def sparse_bytes(work: Workload) -> float:
    """What a step cannot avoid reading."""
    heads = work.heads
    return sum(
        min(n, BUDGET) * heads.token_bytes + (n > BUDGET) * n * heads.sketch_bytes
        for n in work.contexts
    )
