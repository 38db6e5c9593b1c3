"""Drives a cache with seeded data, and holds each stage of its answers against the oracle."""

import contextlib
import itertools
import re
import socket
import subprocess
import time
import urllib.error
import urllib.request
import zlib
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

import oracle
import winnow

TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}
DTYPES = list(TOLERANCE)
REPRESENTATIONS = ["sketch", "mean", "min_max"]
EXAMPLE_OUTPUT = "20008 tokens; the last step read 7% of the cache\n"
LIBRARY_EXAMPLE_OUTPUT = "20008 tokens; the last step read 64 blocks of 16\n"

_names = itertools.count()


def assert_close(actual, expected, tolerance):
    """In relative error, over the whole array."""
    actual = oracle.wide(actual)
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def output_of(*command):
    return subprocess.check_output(command, text=True)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def memory(server, field):
    """In bytes, from the server's /proc/PID/status."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


def probe(server, path):
    """The HTTP status."""
    try:
        with urllib.request.urlopen(f"http://{server.health_address}/{path}") as page:
            return page.status
    except urllib.error.HTTPError as error:
        return error.code


def read_metrics(server):
    """By name and labels, without the prefix."""
    with urllib.request.urlopen(f"http://{server.metrics_address}/metrics") as page:
        lines = re.findall(r"^winnow_(\S+) (\S+)$", page.read().decode(), re.MULTILINE)
    return {name: float(value) for name, value in lines}


class Rig:
    """A new cache, and a copy of all that its sequences hold in layer 0."""

    def __init__(self, client, *, group=2, **spec):
        spec = {"layers": 1, "kv_heads": 2, "head_dim": 64, "dtype": "float32"} | spec
        self.client = client
        self.cache = client.cache(f"rig-{next(_names)}", **spec)
        self.spec = self.cache.spec
        self.q_heads = group * self.spec.kv_heads
        self.random = np.random.default_rng(zlib.crc32(repr(sorted(spec.items())).encode()))
        self.held = {}

    def normal(self, *shape, spread=1.0):
        return (spread * self.random.standard_normal(shape, np.float32)).astype(self.spec.dtype)

    def q(self, tokens):
        return self.normal(tokens, self.q_heads, self.spec.head_dim, spread=2)

    def kv(self, tokens):
        """Keys share an offset, as real ones do."""
        s = self.spec
        offset = np.cos(np.arange(s.kv_heads * s.head_dim)).reshape(s.kv_heads, s.head_dim)
        k = (self.normal(tokens, s.kv_heads, s.head_dim) + offset).astype(s.dtype)
        return k, None if s.value_in_key else self.normal(tokens, s.kv_heads, s.value_dim)

    def sequence(self, tokens=0):
        sequence = self.cache.create_sequence()
        self.held[sequence] = self._stored(*self.kv(0))
        self.append(sequence, *self.kv(tokens))
        return sequence

    def append(self, sequence, k, v):
        self.cache.append([sequence], 0, k, v, lengths=[len(k)])
        self._note([sequence], k, v, [len(k)])

    def fork(self, sequence, length=None):
        fork = sequence.fork(length)
        self.held[fork] = tuple(x[:length] for x in self.held[sequence])
        return fork

    def truncate(self, sequence, length):
        sequence.truncate(length)
        self.held[sequence] = tuple(x[:length] for x in self.held[sequence])

    def step(self, sequences, lengths=None, **options):
        """Steps with random tokens, checks the result and returns it."""
        lengths = lengths or [1] * len(sequences)
        q, (k, v) = self.q(sum(lengths)), self.kv(sum(lengths))
        result = self.cache.step(
            sequences, 0, q, k, v, lengths=lengths, return_blocks=True, **options
        )
        self._note(sequences, k, v, lengths)
        self.check(result, sequences, q, lengths, **options)
        return result

    def attend(self, sequences, q, lengths=None, **options):
        lengths = lengths or [1] * len(sequences)
        result = self.cache.attend(sequences, 0, q, lengths=lengths, return_blocks=True, **options)
        self.check(result, sequences, q, lengths, **options)
        return result

    def check(
        self, result, sequences, q, lengths, selection=None, positions=None, causal=True, **options
    ):
        """The scores are near the oracle's, the blocks are exactly their top k, and the output is
        right over those blocks. So no near-tie can fail a test."""
        s = self.spec
        assert result.output.dtype == q.dtype
        assert result.output.shape == (len(q), self.q_heads, s.value_dim)
        selections = selection if isinstance(selection, list) else [selection] * len(sequences)
        rows = itertools.count()
        for sequence, tokens, chosen in zip(sequences, lengths, selections, strict=True):
            length = len(self.held[sequence][0])
            for token, row in zip(range(tokens), rows, strict=False):
                context = max(0, length - tokens + token + 1) if causal else length
                context = context if positions is None else positions[row] + 1
                plan = oracle.Plan.of(context, s.window, s.block_size, chosen or winnow.Selection())
                blocks = result.blocks[row, :, : plan.count]
                assert (result.blocks[row, :, plan.count :] == -1).all()
                if plan.count == len(plan.blocks):
                    assert blocks.tolist() == [list(plan.blocks)] * s.kv_heads
                else:
                    self.check_choice(blocks, sequence, q[row], plan, chosen, options)
                tokens_read = blocks[:, :, None] * s.block_size + np.arange(s.block_size)
                self.check_output(result, row, sequence, q, tokens_read, plan.view, **options)

    def check_choice(self, blocks, sequence, q, plan, selection, options):
        logit_options = {name: options.get(name) for name in ["scale", "soft_cap"]}
        (scores,), (count,) = self.cache.score(
            [sequence],
            0,
            q[None],
            selection=selection,
            positions=[plan.view.stop - 1],
            **logit_options,
        )
        expected = oracle.scores(
            q,
            self.held[sequence][0],
            sequence.representations(),
            plan,
            self.spec.block_size,
            self._logits(**logit_options),
            selection is not None and selection.shared,
        )
        if not oracle.rounds_either_way(q):
            np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=2e-3)
        assert count == plan.count
        assert blocks.tolist() == [sorted(oracle.top_k(row, count)) for row in scores]

    def check_output(self, result, row, sequence, q, tokens, view, sink_logits=None, **options):
        """Over those of `tokens[kv_head]` that are in view."""
        visible = [t[(view.start <= t) & (t < view.stop)] for t in tokens]
        output, lse = oracle.attention(
            q[row], *self.held[sequence], visible, self._logits(**options), sink_logits
        )
        assert_close(result.output[row], output, TOLERANCE[self.spec.dtype])
        np.testing.assert_allclose(result.lse[row], lse, rtol=1e-5, atol=1e-4)

    def _logits(self, scale=None, soft_cap=None):
        return oracle.Logits(scale or self.spec.head_dim**-0.5, soft_cap)

    def _stored(self, k, v):
        if self.spec.fp8:
            k, v = oracle.fp8(k), None if v is None else oracle.fp8(v)
        return k, k[..., : self.spec.value_dim] if v is None else v

    def _note(self, sequences, k, v, lengths):
        ends = itertools.accumulate(lengths)
        for sequence, end, length in zip(sequences, ends, lengths, strict=True):
            pairs = zip(self.held[sequence], self._stored(k, v), strict=True)
            self.held[sequence] = tuple(
                np.concatenate([a, b[end - length : end]]) for a, b in pairs
            )
