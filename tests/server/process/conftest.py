"""These tests are about the process and its clients, so the CPU back end serves them."""

import contextlib
import subprocess
import sys

import pytest

import winnow
from harness import ADS, BOOKS, OPS


@pytest.fixture
def start():
    """The servers are killed at the end, whatever state a test has left them in."""
    usual = {"device": "cpu", "memory": "64MiB", "health_listen": "127.0.0.1:0"}
    with contextlib.ExitStack() as servers:

        def start_one(**flags):
            server = winnow.LocalServer(**usual | flags)
            servers.callback(server.process.communicate)
            servers.callback(server.process.kill)
            return server

        yield start_one


@pytest.fixture
def tokens(tmp_path):
    path = tmp_path / "tokens"
    path.write_text(f"{ADS} ads\n{BOOKS} books\n{OPS} ops admin\n")
    return path


@pytest.fixture
def command():
    def run(*arguments):
        line = [sys.executable, "-m", "winnow.cli", *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True, timeout=60)

    return run
