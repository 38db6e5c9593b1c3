"""Drives a cache with seeded data, and holds each stage of its answers against the oracle."""

import contextlib
import dataclasses
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
import urllib.error
import urllib.request
import zlib
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

import oracle
import sampling_oracle
import winnow

ROOT = Path(__file__).parents[2]
TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}
DTYPES = list(TOLERANCE)
REPRESENTATIONS = ["sketch", "mean", "min_max"]
METHODS = ["sample", "blocks"]
# In the log of a share, a score or a weight.
LOG_TOLERANCE = {"rtol": 1e-4, "atol": 2e-3}
EXAMPLE_OUTPUT = "20008 tokens; the last step read 7% of the cache\n"
LIBRARY_EXAMPLE_OUTPUT = "20008 tokens; the last step read 1024\n"
# Bearer tokens: each is 16 of its tenant's initial.
ADS, BOOKS, OPS = (letter * 16 for letter in "abo")

_names = itertools.count()


def assert_close(actual, expected, tolerance):
    """In relative error, over the whole array."""
    actual = oracle.wide(actual)
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def assert_best(scores, taken):
    """No score that was left out is better than one that was taken, beyond their tolerance."""
    assert (np.diff(taken) > 0).all()
    worst = scores[taken].min()
    slack = 2 * (LOG_TOLERANCE["atol"] + LOG_TOLERANCE["rtol"] * abs(worst))
    assert np.delete(scores, taken).max(initial=-np.inf) <= worst + slack


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def output_of(*command):
    return subprocess.check_output(command, text=True)


def python(program, **options):
    """Runs it with Winnow, NumPy and this harness at hand, and returns what it printed."""
    header = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
    header += "import os, signal, time, numpy as np, winnow; from harness import *\n"
    command = [sys.executable, "-c", header + textwrap.dedent(program)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert (run.returncode, run.stderr) == (0, "")
    return run.stdout


@contextlib.contextmanager
def paused(server):
    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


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
    """A new cache, and a copy of all that its sequences hold in layer 0.

    Its own steps select by `method`.
    """

    def __init__(self, client, *, name=None, heads_per_kv=2, method="blocks", **spec):
        spec = {"layers": 1, "kv_heads": 2, "head_dim": 64, "dtype": "float32"} | spec
        self.client, self.method = client, method
        self.cache = client.cache(name or f"rig-{next(_names)}", **spec)
        self.spec = self.cache.spec
        self.q_heads = heads_per_kv * self.spec.kv_heads
        shape = [item for item in spec.items() if item[0] != "channel_scales"]
        self.random = np.random.default_rng(zlib.crc32(repr(sorted(shape)).encode()))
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
        result = self.cache.step(sequences, 0, q, k, v, lengths=lengths, **self.listing(options))
        self._note(sequences, k, v, lengths)
        self.check(result, sequences, q, lengths, **options)
        return result

    def attend(self, sequences, q, lengths=None, **options):
        lengths = lengths or [1] * len(sequences)
        result = self.cache.attend(sequences, 0, q, lengths=lengths, **self.listing(options))
        self.check(result, sequences, q, lengths, **options)
        return result

    def by_method(self, selection):
        if isinstance(selection, list):
            return list(map(self.by_method, selection))
        selection = selection or winnow.Selection()
        return selection if selection.dense else dataclasses.replace(selection, method=self.method)

    def listing(self, options):
        """These options, for a call that selects by the rig's method and says what it read."""
        report = "return_tokens" if self.method == "sample" else "return_blocks"
        return options | {"selection": self.by_method(options.get("selection")), report: True}

    def check(
        self, result, sequences, q, lengths, selection=None, positions=None, causal=True, **options
    ):
        """The scores are near the oracle's, the choice follows exactly from them, and the output
        is right over what was chosen. So no near-tie can fail a test."""
        s = self.spec
        assert result.output.dtype == q.dtype
        assert result.output.shape == (len(q), self.q_heads, s.value_dim)
        selections = selection if isinstance(selection, list) else [selection] * len(sequences)
        check_row = self.check_sampled if self.method == "sample" else self.check_blocks
        rows = itertools.count()
        for sequence, tokens, chosen in zip(sequences, lengths, selections, strict=True):
            length = len(self.held[sequence][0])
            for token, row in zip(range(tokens), rows, strict=False):
                context = max(0, length - tokens + token + 1) if causal else length
                context = context if positions is None else positions[row] + 1
                plan = oracle.Plan.of(context, s.window, s.block_size, self.by_method(chosen))
                check_row(result, row, sequence, q, plan, self.by_method(chosen), options)

    def check_blocks(self, result, row, sequence, q, plan, selection, options):
        blocks, size = result.blocks[row, :, : plan.count], self.spec.block_size
        assert (result.blocks[row, :, plan.count :] == -1).all()
        if plan.count == len(plan.blocks):
            assert blocks.tolist() == [list(plan.blocks)] * self.spec.kv_heads
        else:
            k, stored = self.held[sequence][0], sequence.representations()
            scores, count = self.score(sequence, q[row], plan, selection, options)

            def check(query):
                expected = oracle.scores(query, k, stored, plan, size, selection.shared)
                for head, taken in enumerate(blocks):
                    assert set(plan.always) <= set(taken) <= set(plan.blocks)
                    assert_best(expected[head], taken)
                if scores is not None:
                    np.testing.assert_allclose(scores, expected, **LOG_TOLERANCE)

            self.for_some_rounding(q[row], options, check)
            if scores is not None:
                assert count == plan.count
                assert blocks.tolist() == [sorted(oracle.top_k(one, count)) for one in scores]
        tokens = blocks[:, :, None] * size + np.arange(size)
        self.check_output(result, row, sequence, q, tokens, plan.view, **options)

    def check_sampled(self, result, row, sequence, q, plan, selection, options):
        count = (result.tokens[row, 0] >= 0).sum()
        tokens, weights = result.tokens[row, :, :count], result.weights[row, :, :count]
        assert count <= plan.budget
        assert (result.tokens[row, :, count:] == -1).all()
        assert not result.weights[row, :, count:].any()
        if len(plan.view) == plan.budget:
            assert tokens.tolist() == [list(plan.view)] * self.spec.kv_heads
            assert (weights == 1).all()
        else:
            k, stored = self.held[sequence][0], sequence.representations()
            priorities, drawn = self.score(sequence, q[row], plan, selection, options)

            def check(query):
                for head, read in enumerate(tokens):
                    draw = sampling_oracle.Draw(query, k, stored, plan, head)
                    assert len(read) == len(draw.tokens(draw.log_priorities))
                    assert np.isin(draw.fixed, read).all()
                    for stripe in draw.stripes:
                        taken = np.flatnonzero(np.isin(stripe, read))
                        assert len(taken) == min(draw.drawn, len(stripe))
                        assert_best(draw.log_priorities[stripe], taken)
                    # A weight has the errors of a total and of a bar.
                    expected = draw.log_weights(read)
                    np.testing.assert_allclose(np.log(weights[head]), expected, 1e-4, 4e-3)
                    if priorities is not None:
                        own = oracle.wide(priorities[head])
                        logs = np.log(own, out=own.copy(), where=own > 0)
                        np.testing.assert_allclose(logs, draw.log_priorities, **LOG_TOLERANCE)
                        assert drawn == draw.drawn
                        assert np.array_equal(read, draw.tokens(own))

            self.for_some_rounding(q[row], options, check)
        self.check_output(result, row, sequence, q, tokens, plan.view, weights=weights, **options)

    def score(self, sequence, q, plan, selection, options):
        """The scores and the count that the cache reports."""
        logit_options = {name: options.get(name) for name in ["scale", "soft_cap"]}
        position = plan.view.stop - 1
        (scores,), (count,) = self.cache.score(
            [sequence], 0, q[None], selection=selection, positions=[position], **logit_options
        )
        return scores, count

    def channel_scales(self):
        scales = self.cache.describe().channel_scales
        return np.ones((self.spec.kv_heads, 1)) if scales is None else scales[0]

    def for_some_rounding(self, q, options, check):
        """`check(oracle.Query)` must pass for one of the ways in which q may have been rounded."""
        logits, failures = self._logits(options.get("scale"), options.get("soft_cap")), []
        for query in oracle.Query.roundings(q, self.channel_scales(), logits):
            try:
                return check(query)
            except AssertionError as failure:
                failures.append(failure)
        raise failures[0]

    def check_output(
        self, result, row, sequence, q, tokens, view, sink_logits=None, weights=None, **options
    ):
        """Over those of `tokens[kv_head]` that are in view."""
        visible = [t[(view.start <= t) & (t < view.stop)] for t in tokens]
        output, lse = oracle.attention(
            q[row], *self.held[sequence], visible, self._logits(**options), sink_logits, weights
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
