"""A careless front-end, which runs until it is killed: `front_end.py ADDRESS ELSEWHERE TOKEN SEED`.

It prints a word for each thing that happens, and ends with an error at a wrong answer.
"""

import importlib
import os
import random
import signal
import sys
import tempfile

import numpy as np
import pytest

import winnow
from harness import Rig, assert_close
from relay import Relay

SPECS = [
    {},
    {"method": "sample"},
    {"dtype": "bfloat16", "head_dim": 128, "host": True, "hot_tokens": 256},
    {"dtype": "float16", "host": True, "hot_tokens": 512, "method": "sample"},
    {"dtype": "float16", "fp8": True, "representation": "min_max"},
    {"dtype": "float16", "window": 700, "rollback": 10_000, "representation": "mean"},
]
SELECTIONS = [winnow.Selection(budget=256), winnow.Selection(ratio=0.3), winnow.DENSE]


class CancelledError(Exception):
    pass


def cancel(*_):
    raise CancelledError


class FrontEnd:
    def __init__(self, address, elsewhere, token, seed):
        self.random = random.Random(seed)
        self.relay = Relay(address)
        self.on_lane = seed % 3 == 0
        self.client = winnow.connect(self.relay.address, token=token, shared_memory=self.on_lane)
        self.elsewhere = winnow.connect(elsewhere)
        self.rigs = [Rig(self.client, name=f"soak-{i}", **spec) for i, spec in enumerate(SPECS)]
        for rig in self.rigs:
            rig.random = np.random.default_rng(seed)
        # Importing PyTorch takes seconds, so only some have pages of their own.
        self.twins = importlib.import_module("twins") if seed % 4 < 2 else None
        self.pages, self.paged_tokens = None, 0
        self.device = self.elsewhere.status().device.split(":")[0]

    def act(self):
        rig = self.random.choice(self.rigs)
        if not rig.held:
            return self.create(rig, None)
        actions = {
            self.step: 12,
            self.create: 2,
            self.fork: 2,
            self.truncate: 2,
            self.read: 1,
            self.reserve: 1,
            self.operate: 1,
            self.retry: 1,
            self.cancel: 1,
            self.save: 1,
            self.move: 1,
            self.fail_a_write: 1,
            self.take_an_odd_page: 1,
            self.step_on_pages: 6 if self.twins else 0,
            self.fork_the_process: 0.3,
            self.release: len(rig.held),
            self.forget: 0.3,
        }
        (action,) = self.random.choices(list(actions), list(actions.values()))
        return action(rig, self.random.choice(list(rig.held)))

    def create(self, rig, _):
        rig.sequence(self.random.choice([0, 1, 300, 1100, 2500]))
        return "created"

    def step(self, rig, _):
        batch = self.random.sample(list(rig.held), min(len(rig.held), 3))
        lengths = self.random.choices([1, 1, 1, 2], k=len(batch))
        rig.step(batch, lengths, selection=self.random.choices(SELECTIONS, k=len(batch)))
        return "checked"

    def fork(self, rig, sequence):
        rig.fork(sequence, self.random.randint(0, len(rig.held[sequence][0])))
        return "forked"

    def truncate(self, rig, sequence):
        rig.truncate(sequence, len(rig.held[sequence][0]) * 3 // 4)
        return "truncated"

    def read(self, rig, sequence):
        for stored, expected in zip(sequence.read(), rig.held[sequence], strict=True):
            assert_close(stored, expected.astype("float64"), 1e-3 * rig.spec.fp8)
        return "read"

    def reserve(self, rig, sequence):
        sequence.reserve(self.random.choice([0, 2000, 8000]))
        return "reserved"

    def operate(self, rig, _):
        x = rig.random.standard_normal((40, 64))
        matrix = self.client.ops.block_sparse.random((64, 64), 16, 5, dtype="float64")
        assert_close(matrix.matmul(self.client.ops.store(x)), x @ matrix.to_dense().T, 1e-13)
        return "operated"

    def retry(self, rig, sequence):
        self.relay.lose_a_reply = not self.on_lane
        rig.step([sequence])
        assert sequence.length() == len(rig.held[sequence][0])
        return "checked" if self.on_lane else "retried"

    def cancel(self, rig, sequence):
        """The abandoned write lands before the truncation, or arrives after it, or neither."""
        tokens = self.random.choice([1, 1500])
        arrays = rig.q(tokens), *rig.kv(tokens)
        held = rig.held.pop(sequence)  # Until it is known again what it holds.
        self.relay.delay = 0.1
        outcome = "rolled_back"
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.01)
                rig.cache.step([sequence], 0, *arrays, lengths=[tokens])
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except CancelledError:
            outcome = "cancelled"
        sequence.truncate(len(held[0]))
        rig.held[sequence] = held
        rig.step([sequence])
        return outcome

    def save(self, rig, sequence):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            sequence.save(f"{folder}/chat")
            rig.held[rig.cache.load(f"{folder}/chat")] = rig.held[sequence]
        return "saved"

    def move(self, rig, sequence):
        held = rig.held.pop(sequence)
        sequence.move(self.elsewhere)
        sequence.move(self.client)
        rig.held[sequence] = held
        self.read(rig, sequence)
        return "moved"

    def fail_a_write(self, rig, sequence):
        k, v = rig.kv(1)
        rig.cache.submit.append([sequence], 0, k[..., :8], v)
        with pytest.raises(winnow.WinnowError):
            sequence.fork()
        held = rig.held.pop(sequence)
        sequence.truncate(len(held[0]))
        rig.held[sequence] = held
        return "failed"

    def take_an_odd_page(self, *_):
        dim = 8 * self.random.randint(1, 8)
        cache = self.client.cache(f"odd-{dim}", layers=1, kv_heads=1, head_dim=dim, dtype="float32")
        sequence, x = cache.create_sequence(), np.full((1, 1, dim), dim, "float32")
        assert (cache.step([sequence], 0, x, x, x).output == dim).all()
        return "checked"

    def step_on_pages(self, *_):
        pages, self.pages = self.pages, None  # Until it is known again what they hold.
        if pages is None or self.paged_tokens > 900:
            pages, self.paged_tokens = self.twins.Twins(self.client, self.device, layers=2), 0
            self.table = self.random.sample(range(16), 16)
        tokens = self.random.choice([1, 1, 3, 100])
        self.paged_tokens += tokens
        self.relay.lose_a_reply = not self.on_lane and self.random.random() < 0.1
        pages.step([self.table], [self.paged_tokens], [0, tokens], selection=SELECTIONS[0])
        self.pages = pages
        return "paged"

    def fork_the_process(self, rig, sequence):
        if (child := os.fork()) == 0:
            try:
                rig.step([sequence])
            except winnow.FailedPreconditionError:
                self.client.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        return "parent"

    def release(self, rig, sequence):
        sequence.release()
        del rig.held[sequence]
        return "released"

    def forget(self, rig, sequence):
        del rig.held[sequence]
        return "forgotten"


def main(address, elsewhere, token, seed):
    signal.signal(signal.SIGALRM, cancel)
    front_end = None
    while True:
        try:
            front_end = front_end or FrontEnd(address, elsewhere, token, int(seed))
            print(front_end.act(), flush=True)
        except winnow.ResourceExhaustedError:
            print("full", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
