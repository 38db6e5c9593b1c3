"""The server's dense repeats of sampled steps."""

import time

import numpy as np
import pytest

import oracle
import winnow
from harness import Rig, read_metrics

SPARSE = winnow.Selection(budget=256)


def settled(server, samples):
    """The metrics, once that many samples are audited or dropped."""
    deadline = time.monotonic() + 60
    while True:
        metrics = read_metrics(server)
        if metrics["audit_output_error_count"] + metrics["audits_dropped_total"] >= samples:
            return metrics
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_audit_finds_the_true_mass_and_error(start_server, dtype, method):
    server = start_server(memory="64MiB", audit_rate=1)
    with winnow.connect(server.address) as client:
        rig = Rig(client, dtype=dtype, window=2000, method=method)
        short, long = rig.sequence(100), rig.sequence(3000)
        options = {"scale": 0.2, "soft_cap": 6.0, "sink_logits": np.arange(4.0) + 5}
        q = rig.q(4)
        exact = rig.attend([long], q[3:], selection=winnow.DENSE, **options)
        listing = rig.listing(options | {"selection": SPARSE})
        sparse = rig.cache.attend([short, long], 0, q, lengths=[1, 3], **listing)
        metrics = settled(server, 1)

    difference = oracle.wide(sparse.output[3]) - oracle.wide(exact.output[0])
    error = np.linalg.norm(difference) / np.linalg.norm(oracle.wide(exact.output))
    assert metrics["audit_output_error_count"] == 1
    assert metrics["audit_output_error_sum"] == pytest.approx(error, rel=1e-2)
    assert metrics["audit_kept_mass_count"] == 4
    read = sparse.lse[3]
    if method == "sample":
        tokens, logits = [t[t >= 0] for t in sparse.tokens[3]], oracle.Logits(0.2, 6.0)
        _, read = oracle.attention(q[3], *rig.held[long], tokens, logits, options["sink_logits"])
    assert metrics["audit_kept_mass_sum"] == pytest.approx(np.exp(read - exact.lse).sum(), rel=1e-4)
    assert metrics["read_bytes_total"] == sparse.bytes_read + exact.bytes_read


def test_the_rate_is_a_share_of_the_steps(start_server):
    server = start_server(memory="64MiB", audit_rate=0.25)
    with winnow.connect(server.address) as client:
        rig = Rig(client)
        forks = rig.cache.fork([rig.sequence(500)] * 400)
        rig.cache.attend(forks, 0, rig.q(400), selection=SPARSE)
        metrics = settled(server, 70)
    assert metrics["audit_output_error_count"] + metrics["audits_dropped_total"] <= 130


def test_audits_hold_no_pages_and_never_see_rewritten_tokens(start_server):
    server = start_server(memory="64MiB", audit_rate=1)
    with winnow.connect(server.address) as client:
        rig = Rig(client)
        k, v = rig.kv(1000)
        ones = np.ones_like(v)  # Any selection gives the right output, until they are rewritten.
        forks = rig.cache.create_sequences(50)
        for fork in forks:
            rig.cache.append(fork, 0, k, ones, lengths=1000)
        rig.cache.attend(forks, 0, rig.q(50), selection=SPARSE)
        rig.cache.release(forks[25:])
        rig.cache.truncate(forks[:25], 900)
        for fork in forks[:25]:
            rig.cache.append(fork, 0, k[:100], -ones[:100], lengths=100)
        assert settled(server, 50)["audit_output_error_sum"] < 1e-3
        rig.cache.release(forks)
        assert client.status().pages_in_use == 0
