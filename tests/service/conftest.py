"""These tests are about the process and its clients, so the CPU back end serves them."""

import contextlib
import subprocess
import sys

import pytest

import winnow


@pytest.fixture
def start():
    with contextlib.ExitStack() as servers:
        usual = {"device": "cpu", "memory": "64MiB", "health_listen": "127.0.0.1:0"}
        yield lambda **flags: servers.enter_context(winnow.LocalServer(**usual | flags))


@pytest.fixture
def tokens(tmp_path):
    """A file in which each token is 16 of its tenant's initial."""
    path = tmp_path / "tokens"
    path.write_text(f"{'a' * 16} ads\n{'b' * 16} books\n{'o' * 16} ops admin\n")
    return path


@pytest.fixture
def command():
    def run(*arguments):
        line = [sys.executable, "-m", "winnow.cli", *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True, timeout=60)

    return run
