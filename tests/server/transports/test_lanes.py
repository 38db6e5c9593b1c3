"""Shared memory between real processes. tests/server/engine runs over it too."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import winnow
from harness import Rig, read_metrics


def await_lanes(server, count):
    deadline = time.monotonic() + 30
    while read_metrics(server)["lanes"] != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def thread_states(pid):
    for stat in Path(f"/proc/{pid}/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # The thread has ended.
            yield stat.read_text().split(") ")[1][0]


def test_a_call_larger_than_its_lane(start_server):
    server = start_server(memory="256MiB", lane_size="4MiB")
    outputs = []
    for shared_memory in (False, True):
        with winnow.connect(server.address, shared_memory=shared_memory) as client:
            rig = Rig(client, heads_per_kv=8, window=64)
            step = rig.cache.step(rig.sequence(), 0, rig.q(1500), *rig.kv(1500), lengths=1500)
            outputs.append(step.output)
    assert np.array_equal(*outputs)


def test_a_killed_client_frees_its_lane(start_server):
    server = start_server(memory="64MiB", max_lanes=1)
    program = f"""
import winnow
client = winnow.connect({server.address!r}, shared_memory=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as holder:
        await_lanes(server, 1)
        with pytest.raises(winnow.ResourceExhaustedError, match=r"limit is 1 \(--max_lanes\)"):
            winnow.connect(server.address, shared_memory=True)
        holder.kill()
    await_lanes(server, 0)
    with winnow.connect(server.address, shared_memory=True) as client:
        assert client.status().sequences == 0


def test_a_step_in_flight_outlives_its_server(tmp_path):
    flags = {"listen": f"unix:{tmp_path}/rpc", "lane_listen": f"unix:{tmp_path}/lane"}
    with (
        winnow.LocalServer(device="cpu", **flags) as first,
        winnow.connect(first.address, shared_memory=True, retry_for=30) as client,
    ):
        rig = Rig(client)
        sequence = rig.sequence(10)
        first.process.send_signal(signal.SIGSTOP)
        os.waitpid(first.process.pid, os.WUNTRACED)
        future = rig.cache.submit.step(sequence, 0, rig.q(1), *rig.kv(1))
        assert not future.done()
        first.process.kill()
        first.process.wait()
        with winnow.LocalServer(device="cpu", **flags):
            with pytest.raises(winnow.SequenceLostError, match="restarted"):
                future.result()
            assert client.status().sequences == 0
    assert not (tmp_path / "lane").exists()


def test_an_idle_lane_sleeps():
    with (
        winnow.LocalServer(device="cpu") as server,
        winnow.connect(server.address, shared_memory=True) as client,
    ):
        rig = Rig(client)
        rig.step([rig.sequence(10)])
        deadline = time.monotonic() + 30
        while set(thread_states(server.process.pid)) != {"S"}:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert client.status().sequences == 1


def test_when_there_is_no_lane_to_be_had(tmp_path):
    with (
        winnow.LocalServer(device="cpu", lane_listen="") as server,
        pytest.raises(winnow.FailedPreconditionError, match="no shared memory"),
    ):
        winnow.connect(server.address, shared_memory=True)
    with winnow.LocalServer(device="cpu", lane_listen=f"unix:{tmp_path}/lane") as server:
        (tmp_path / "lane").unlink()
        with pytest.raises(winnow.FailedPreconditionError, match="a server on this host"):
            winnow.connect(server.address, shared_memory=True)


def test_a_message_over_the_limit(start_server):
    server = start_server(memory="64MiB", max_request_size="4MiB")
    with winnow.connect(server.address, shared_memory=True) as client:
        with pytest.raises(winnow.ResourceExhaustedError, match="the limit is 4194304"):
            client.open_cache("x" * 5_000_000)
        assert client.caches() == []
