"""Two tenants' front-ends come, misbehave and are killed, while the pool is mostly full."""

import contextlib
import itertools
import os
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from disturbances import LEASE, TOKENS, Disturbances

import winnow
from harness import ADS, BOOKS, Rig, eventually, read_metrics
from twins import GraphDecoder

HERE = Path(__file__).parent
AT_ONCE = 3
EVENTS = {
    "checked",
    "cancelled",
    "retried",
    "saved",
    "moved",
    "failed",
    "forgotten",
    "full",
    "paged",
}


class Soak:
    def __init__(self, start_server, folder):
        self.folder, self.tokens = folder, folder / "tokens"
        self.tokens.write_text(TOKENS)
        sizes = {"memory": "64MiB", "host_memory": "8MiB", "workspace": "16MiB", "lease": LEASE}
        limits = {"max_tenant_memory": "48MiB", "max_queue": 8, "max_streams": 64}
        self.server = start_server(
            tokens=self.tokens, lane_size="4MiB", audit_rate=0.1, **sizes, **limits
        )
        self.elsewhere = start_server(**sizes)
        self.seeds, self.events = itertools.count(), Counter()

    def live_and_die(self, seed):
        """Returns what happened to one front-end."""
        places = self.server.address, self.elsewhere.address
        command = [
            sys.executable,
            HERE / "front_end.py",
            *places,
            (ADS, BOOKS)[seed % 2],
            str(seed),
        ]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OMP_NUM_THREADS": "1",
        }
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=environment, cwd=self.folder
        ) as process:
            first = process.stdout.readline()
            time.sleep(random.Random(seed).uniform(0.5, 8))
            process.kill()
            events = Counter([*first.split(), *process.stdout.read().split(), "killed"])
        assert process.returncode == -9, f"seed {seed}"
        return events

    def run(self, seconds):
        """Returns the server's metrics, once all is quiet again."""
        end = time.monotonic() + seconds

        def succession(_):
            seeds = itertools.takewhile(lambda _: time.monotonic() < end, self.seeds)
            return sum(map(self.live_and_die, seeds), Counter())

        client = winnow.connect(self.server.address, token=BOOKS)
        with client, ThreadPoolExecutor(AT_ONCE) as threads:
            rig = Rig(client, name="bystander")
            sequence = rig.sequence(1000)
            lives = threads.map(succession, range(AT_ONCE))
            disturbances = Disturbances(self.server, self.tokens, rig).all()
            for disturb in disturbances * max(1, round(seconds / 40)):
                time.sleep(1.5)
                disturb()
                with contextlib.suppress(winnow.ResourceExhaustedError):
                    rig.step([sequence])
            self.events += sum(lives, Counter())
            rig.step([sequence])

        for server in (self.server, self.elsewhere):
            eventually(lambda server=server: is_empty(read_metrics(server)))
        return read_metrics(self.server)


def is_empty(metrics):
    in_use = ["pages", "sequences", "stored", "allocated_bytes", "streams", "lanes"]
    return not any(map(metrics.get, in_use)) and all(
        metrics[f"{name}_free_bytes"] == metrics[f"{name}_bytes"] for name in ("pool", "host_pool")
    )


def count_requests(metrics):
    return sum(count for name, count in metrics.items() if name.startswith("requests_total"))


def test_soak(start_server, device, pytestconfig, tmp_path):
    soak, seconds = Soak(start_server, tmp_path), pytestconfig.getoption("--soak")
    descriptors = Path(f"/proc/{soak.server.process.pid}/fd")
    idle = len(list(descriptors.iterdir()))

    # The first run brings tables and buffers to their sizes.
    before, after = soak.run(seconds / 3), soak.run(2 * seconds / 3)
    requests = count_requests(after) - count_requests(before)
    growth = after["heap_bytes"] - before["heap_bytes"]
    print(dict(soak.events), f"the heap grew by {growth:.0f} bytes in {requests:.0f} requests")
    assert set(soak.events) >= EVENTS
    assert growth < 256 * requests
    assert "whose leases ended" in soak.server.log()
    eventually(lambda: len(list(descriptors.iterdir())) <= idle + 4)

    if device == "cuda":
        with winnow.connect(soak.server.address, token=ADS, retry_for=0.2) as client:
            GraphDecoder(client).check_that_it_survives_the_death_of(soak.server)
