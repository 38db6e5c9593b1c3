"""Front-ends come, misbehave and are killed, while the server's pool is mostly full."""

import itertools
import os
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import eventually, memory, read_metrics

HERE = Path(__file__).parent
AT_ONCE = 3


def live_and_die(address, seed):
    """Returns what happened to it."""
    command = [sys.executable, HERE / "front_end.py", address, str(seed)]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(HERE.parent), *sys.path]),
        "OMP_NUM_THREADS": "1",
    }
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        first = process.stdout.readline()
        time.sleep(random.Random(seed).uniform(0.5, 8))
        process.kill()
        events = Counter([*first.split(), *process.stdout.read().split(), "killed"])
    assert process.returncode == -9, f"seed {seed}"
    return events


def test_soak(start_server, pytestconfig):
    server = start_server(
        memory="64MiB",
        host_memory="8MiB",
        workspace="16MiB",
        lane_size="4MiB",
        lease=5,
        audit_rate=0.1,
    )
    descriptors = Path(f"/proc/{server.process.pid}/fd")
    idle = len(list(descriptors.iterdir()))
    deadline = time.monotonic() + pytestconfig.getoption("--soak")

    def succession(first):
        seeds = itertools.takewhile(
            lambda _: time.monotonic() < deadline, itertools.count(first, AT_ONCE)
        )
        return sum((live_and_die(server.address, seed) for seed in seeds), Counter())

    resident = []
    with ThreadPoolExecutor(AT_ONCE) as threads:
        lives = threads.map(succession, range(AT_ONCE))
        while time.monotonic() < deadline:
            resident.append(memory(server, "VmRSS") / 2**20)
            time.sleep(0.2)
        events = sum(lives, Counter())

    # The first half touches the pool and the workspaces.
    quarter = len(resident) // 4
    levels = [round(statistics.median(resident[i * quarter :][:quarter])) for i in range(4)]
    print(dict(events), "resident MiB by quarter:", levels)
    assert {"checked", "cancelled", "retried", "forgotten", "full", "killed"} <= set(events)
    assert levels[3] < levels[2] + 24

    in_use = ["pages", "sequences", "stored", "streams", "lanes"]
    eventually(lambda: not any(map(read_metrics(server).get, in_use)))
    assert read_metrics(server)["pool_free_bytes"] == 64 * 2**20
    assert "whose leases ended" in server.log()
    eventually(lambda: len(list(descriptors.iterdir())) <= idle + 4)
