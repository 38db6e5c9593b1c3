"""Servers for the tests. A test that asks for `device` runs on both back ends, and one that
asks for `client` over both transports."""

import contextlib
import functools
import gc
import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytest.register_assert_rewrite(
    "harness", "operator_harness", "paged_engine", "prefill_oracle", "stubs"
)

import stubs  # noqa: E402
import winnow  # noqa: E402
from harness import METHODS, ROOT, Rig  # noqa: E402

os.environ["PATH"] += os.pathsep + str(ROOT / "build" / "bin")


def pytest_addoption(parser):
    parser.addoption("--sanitizer", help="run GPU servers under this tool of compute-sanitizer")
    parser.addoption("--soak", type=float, default=60, help="the soak's length, in seconds")
    parser.addoption("--capture_file", type=Path, help="replay this output of `winnow capture`")


@pytest.fixture(scope="session")
def pb(tmp_path_factory):
    return stubs.generate(tmp_path_factory.mktemp("stubs"))


@pytest.fixture(scope="session")
def pem(tmp_path_factory):
    """Certificates for "server" and "client" from "ca", and one that "stranger" signed itself."""
    folder = tmp_path_factory.mktemp("pem")
    signed = "-CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1,DNS:winnow.test"
    for name, more in {"ca": "", "stranger": "", "server": signed, "client": signed}.items():
        line = f"""openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name}
            -keyout {name}.key -out {name}.crt {more}"""
        subprocess.run(line.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="session")
def has_gpu():
    return all(map(shutil.which, ["nvidia-smi", "nvcc"]))


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request, has_gpu):
    if request.param == "cuda" and not has_gpu:
        pytest.skip("needs a GPU and nvcc")
    return request.param


@contextlib.contextmanager
def serving(config, device, **flags):
    tool = config.getoption("--sanitizer") if device == "cuda" else None
    # The tool keeps each launch's records until a synchronization, and the server makes none.
    options = f"--tool={tool}", "--error-exitcode=9", "--force-synchronization-limit=64"
    wrapper = ["compute-sanitizer", *options] if tool else []
    with winnow.LocalServer(device=device, wrapper=wrapper, **flags) as server:
        yield server
        assert server.stop() in (0, -9), server.log()
        if tool:
            print(server.log())


@pytest.fixture(scope="session")
def server(pytestconfig, device):
    # The small workspace makes modest requests span several launches.
    with serving(
        pytestconfig, device, memory="2GiB", host_memory="256MiB", workspace="16MiB"
    ) as running:
        yield running


@pytest.fixture
def start_server(pytestconfig, device):
    """Starts servers with the test's own flags."""
    with contextlib.ExitStack() as servers:
        yield lambda **flags: servers.enter_context(serving(pytestconfig, device, **flags))


def pytest_generate_tests(metafunc):
    """`shared_memory` takes both values, unless the module's TRANSPORTS names one."""
    if "shared_memory" in metafunc.fixturenames:
        names = getattr(metafunc.module, "TRANSPORTS", ["grpc", "lane"])
        metafunc.parametrize("shared_memory", [name == "lane" for name in names], ids=names)


@pytest.fixture
def client(server, shared_memory):
    """Every test also shows that its pages all come back."""
    with winnow.connect(server.address, shared_memory=shared_memory) as connected:
        yield connected
        for cache in connected.caches():
            connected.delete_cache(cache.name, force=True)
        if connected.status().pages_in_use > 0:
            gc.collect()  # A traceback may still refer to what the test stored.
        status = connected.status()
        assert (status.pages_in_use, status.free_bytes) == (0, status.total_bytes)
        assert status.host_free_bytes == status.host_total_bytes


@pytest.fixture(params=METHODS)
def method(request):
    return request.param


@pytest.fixture
def ops(client):
    return client.ops


@pytest.fixture
def make_rig(client):
    return functools.partial(Rig, client)
