"""The metrics, the dashboard and the alerts, in a real Prometheus."""

import contextlib
import json
import math
import re
import subprocess
import threading
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import winnow
from harness import ROOT, Rig, eventually, free_port, read_metrics, running


@pytest.fixture
def server(start):
    return start(host_memory="64MiB", audit_rate=1)


@pytest.fixture
def load(server):
    """Makes a little of everything happen."""
    rig = Rig(winnow.connect(server.address), host=True)
    sequence = rig.sequence(3000)

    def run():
        rig.step([sequence])
        with pytest.raises(winnow.InvalidArgumentError):
            sequence.truncate(-1)

    return run


def test_every_dashboard_query_returns_data(server, load, tmp_path):
    job = {
        "job_name": "winnow",
        "scrape_interval": "500ms",
        "static_configs": [{"targets": [server.metrics_address]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    panels = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
    waiting = {target["expr"] for panel in panels for target in panel["targets"]}
    assert len(waiting) > 20

    def has_data(query):
        query = query.replace("$__rate_interval", "1m").replace("$instance", ".*")
        url = f"http://{address}/api/v1/query?query={urllib.parse.quote(query)}"
        with contextlib.suppress(OSError), urllib.request.urlopen(url) as page:
            series = json.load(page)["data"]["result"]
            return any(math.isfinite(float(one["value"][1])) for one in series)
        return False

    def all_have_data():
        load()
        waiting.difference_update([query for query in waiting if has_data(query)])
        return not waiting

    with running(
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
        cwd=tmp_path,
    ):
        try:
            eventually(all_have_data)
        finally:
            assert not waiting


def test_promtool_accepts_the_metrics(server, load):
    load()
    with urllib.request.urlopen(f"http://{server.metrics_address}/metrics") as page:
        assert subprocess.run(["promtool", "check", "metrics"], input=page.read()).returncode == 0


@pytest.mark.parametrize(
    "arguments",
    [
        "check config deploy/prometheus/prometheus.yml",
        "test rules tests/server/process/alerts_test.yml",
    ],
)
def test_promtool_accepts_the_alerts(arguments):
    assert subprocess.run(["promtool", *arguments.split()], cwd=ROOT).returncode == 0


def test_the_alerts_and_the_manual_name_real_metrics(server, load):
    def names(text):
        return {
            re.sub("_(bucket|sum|count)$", "", name) for name in re.findall(r"winnow_(\w+)", text)
        }

    load()
    real = names(" ".join(f"winnow_{name}" for name in read_metrics(server)))
    assert names((ROOT / "deploy/prometheus/alerts.yml").read_text()) <= real
    assert names((ROOT / "docs/monitoring.md").read_text()) == real


def test_status_shows_the_load_and_a_saving_that_exact_prompts_do_not_dilute(start, command):
    server = start()
    rig = Rig(winnow.connect(server.address))
    sequence = rig.sequence(3000)
    step = rig.step([sequence], selection=winnow.Selection(budget=256))
    q, done = rig.q(500), threading.Event()

    def read_prompts():
        while not done.is_set():
            rig.cache.attend([sequence], 0, q, lengths=[500], selection=winnow.DENSE)

    def busy_and_saved():
        *_, busy, saved, _ = command("status", f"--server={server.address}").stdout.split("|")
        return int(busy.strip(" %")), saved.split()[1]

    share = f"({1 - step.bytes_read / step.dense_bytes:.0%})"
    assert busy_and_saved() == (0, share)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(read_prompts)
        try:
            busy, saved = busy_and_saved()
        finally:
            done.set()
    assert busy > 0
    assert saved == share
    metrics = read_metrics(server)
    assert metrics["sparse_read_bytes_total"] == step.bytes_read < metrics["read_bytes_total"] / 100
