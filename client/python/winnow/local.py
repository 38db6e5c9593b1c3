"""A server in a child process, for demos, evaluations and tests."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from winnow.errors import UnavailableError

_START_SECONDS = 120


def server_program() -> str:
    """The `winnow-server` that is on the PATH, or else the one that came with this package."""
    folders = [*os.get_exec_path(), str(Path(__file__).parent / "bin")]
    if program := shutil.which("winnow-server", path=os.pathsep.join(folders)):
        return program
    raise UnavailableError("winnow-server is not on the PATH; ./dev builds it in build/bin")


class LocalServer:
    """Runs `winnow-server` on free loopback ports: the one on the PATH, or else the package's own.

    It ends with `stop`, or when this process does, even if that is killed.

    Args:
        wrapper: A command to run the server under, such as a profiler.
        **flags: The server's flags, such as `device="cpu"` or `memory="2GiB"`.

    Attributes:
        address: What to pass to `winnow.connect`.
        metrics_address: Where Prometheus finds /metrics, if anywhere.
        health_address: Likewise, /livez and /readyz.
        process: The server's.
    """

    def __init__(self, *, wrapper: Sequence[str] = (), **flags: object) -> None:
        flags = {"listen": "127.0.0.1:0", "metrics_listen": "127.0.0.1:0"} | flags
        arguments = [f"--{name}={value}" for name, value in flags.items()]
        self._owner = os.getpid()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._log.close)
        self.process = subprocess.Popen(
            [*wrapper, server_program(), "--stop_with_stdin", *arguments],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            # Idle threads must not spin on cores that the caller needs.
            env={"OMP_WAIT_POLICY": "passive"} | os.environ,
        )
        try:
            self.address = self._await_address()
        except BaseException:
            self.process.kill()
            self.process.communicate()
            raise
        self.metrics_address = self._logged("metrics on")
        self.health_address = self._logged("health on")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.stop() != 0 and error is not None:
            error.add_note(f"winnow-server ended with {self.process.returncode}:\n{self.log()}")

    def log(self) -> str:
        """All that the server has printed."""
        log = self._log.fileno()
        return os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace")

    def stop(self) -> int:
        """Shuts the server down without draining it, and returns its exit status.

        In a forked child it does nothing, since the server is the parent's.
        """
        if os.getpid() != self._owner:
            return 0
        if self.process.poll() is None:
            # Under a wrapper, the server is not the process that was started.
            os.kill(int(self._logged("as process") or self.process.pid), signal.SIGINT)
        if self.process.stdin is not None:
            self.process.stdin.close()
        return self.process.wait()

    def _logged(self, words: str) -> str | None:
        for line in self.log().split("\n")[:-1]:
            message = json.loads(line)["message"] if line.startswith('{"time"') else line
            if match := re.search(f"{words} (.+)", message or ""):
                return match[1]
        return None

    def _await_address(self) -> str:
        deadline = time.monotonic() + _START_SECONDS
        while (address := self._logged("listening on")) is None:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise UnavailableError(f"winnow-server did not start:\n{self.log()}")
            time.sleep(0.01)
        return address
