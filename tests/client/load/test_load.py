"""The load generator."""

import json
import subprocess

import pytest

import winnow
from harness import read_metrics

SMALL = ["--context=1K", "--budget=256", "--q_heads=4", "--kv_heads=2", "--head_dim=32"]


def load(server, *flags):
    command = ["winnow-load", f"--address={server.address}", "--duration=0.3", *SMALL, *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    "flags",
    [
        ["--in_flight=2", "--layers=3"],
        ["--shared_memory", "--appender"],
        ["--rate=100", "--latent_dim=16"],
    ],
)
def test_a_sweep_counts_what_the_server_did(start_server, flags):
    server = start_server(memory="256MiB")
    run = load(server, "--clients=1,3", "--batch=2", "--json", *flags)
    assert run.returncode == 0, run.stderr
    rows = json.loads(run.stdout)
    assert [row["clients"] for row in rows] == [1, 3]
    for row in rows:
        assert 0 < row["kernels_us"] < row["p50_us"] <= row["p99_us"]
        assert row["tokens_per_s"] <= 2 * row["steps"] / 0.3
    served = read_metrics(server)['requests_total{code="OK",method="Step"}']
    assert 0 < sum(row["steps"] for row in rows) <= served
    with winnow.connect(server.address) as client:
        assert (client.caches(), client.status().pages_in_use) == ([], 0)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--clients=1,many", '--clients has "many"'),
        ("--batch=0", "--batch is 0, and must be from 1 to 4096"),
        ("--context=long", "must be a number such as"),
        ("--head_dim=7", "head_dim is 7"),
    ],
)
def test_bad_flags(server, flag, message):
    run = load(server, flag)
    assert run.returncode == 1
    assert message in run.stderr
