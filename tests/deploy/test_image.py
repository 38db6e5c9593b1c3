"""The Dockerfile, on a base made here and with this host's CUDA toolkit, so that it needs neither a
registry nor a container runtime. It needs root."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import winnow
from harness import EXAMPLE_OUTPUT, ROOT, free_port, output_of


@pytest.fixture
def buildah(tmp_path, monkeypatch):
    monkeypatch.setenv("BUILDAH_ISOLATION", "chroot")
    # HEALTHCHECK is not in the OCI format.
    monkeypatch.setenv("BUILDAH_FORMAT", "docker")
    yield [
        "buildah",
        "--storage-driver=vfs",
        f"--root={tmp_path}/images",
        f"--runroot={tmp_path}/run",
    ]
    shutil.rmtree(tmp_path)


def test_the_image_answers_a_step(buildah, tmp_path):
    base = output_of(*buildah, "from", "scratch").strip()
    output_of(
        "debootstrap", "--variant=minbase", "bookworm", output_of(*buildah, "mount", base).strip()
    )
    output_of(*buildah, "config", "--env=PATH=/usr/sbin:/usr/bin", base)
    output_of(*buildah, "commit", "--rm", base, "localhost/base")
    cuda = Path(shutil.which("nvcc")).resolve().parents[1]
    bases = [f"--build-arg={stage}_IMAGE=localhost/base" for stage in ("BUILD", "RUNTIME")]
    output_of(
        *buildah,
        "build",
        "--pull-never",
        *bases,
        f"--volume={cuda}:/usr/local/cuda:ro",
        "--tag=winnow",
        ROOT,
    )

    config = json.loads(output_of(*buildah, "inspect", "winnow"))["Docker"]["config"]
    inside = [*buildah, "run", output_of(*buildah, "from", "--pull-never", "winnow").strip(), "--"]
    assert output_of(*inside, "id", "-u") == "10001\n"
    assert output_of(*inside, "bash", "-c", "type -p cc c++ cmake nvcc python3 || true") == ""

    port = str(free_port())
    health_check = [
        *inside,
        *(word.replace("9465", port) for word in config["Healthcheck"]["Test"][1:]),
    ]
    assert subprocess.run(health_check).returncode != 0
    # LocalServer's flags come last, and keep it on loopback. The shell drops its own program.
    wrapper = [*inside, "bash", "-c", f'exec {" ".join(config["Entrypoint"])} "$@"']
    with winnow.LocalServer(wrapper=wrapper, health_listen=f"127.0.0.1:{port}") as server:
        assert (
            output_of(sys.executable, ROOT / "examples/decode.py", server.address) == EXAMPLE_OUTPUT
        )
        assert subprocess.run(health_check).returncode == 0
        assert "built without CUDA" not in server.log()
