"""Each way to install Winnow runs a step, away from the checkout."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

import winnow
from harness import EXAMPLE_OUTPUT, LIBRARY_EXAMPLE_OUTPUT, ROOT, eventually, output_of

NO_SERVER_ON_PATH = os.environ | {"PATH": os.defpath}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """The tarball, unpacked."""
    output_of(ROOT / "dev", "package")
    folder = tmp_path_factory.mktemp("a place")
    shutil.unpack_archive(*ROOT.glob("dist/winnow-*.tar.gz"), folder)
    return next(folder.iterdir())


@pytest.fixture
def address(prefix, tmp_path, monkeypatch):
    """Of the tarball's server."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(prefix / "bin"), prepend=os.pathsep)
    shutil.copytree(ROOT / "examples", "examples")
    with winnow.LocalServer() as server:
        yield server.address


def system_libraries(program, prefix):
    found = [line.split() for line in output_of("ldd", program).splitlines() if "=>" in line]
    return {
        name.split(".")[0] for name, _, *path in found if not " ".join(path).startswith(str(prefix))
    }


def test_the_tarball(prefix, address):
    assert "p50" in output_of("winnow-load", f"--address={address}", "--context=1K", "--duration=1")
    for program in prefix.glob("bin/*"):
        assert system_libraries(program, prefix) <= {"libc", "libm", "libresolv"}
    assert "Apache License" in (prefix / "share/licenses/winnow").read_text()


def test_find_package(prefix, address):
    output_of("cmake", "-S", "examples", "-B", "build", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", "build")
    assert output_of("build/winnow-example", address) == EXAMPLE_OUTPUT
    assert output_of("build/winnow-library-example") == LIBRARY_EXAMPLE_OUTPUT


def test_the_library_needs_neither_grpc_nor_protobuf(prefix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.25)
        project(engine CXX)
        find_package(winnow REQUIRED COMPONENTS kernels)
        add_executable(engine "{ROOT}/examples/library.cc")
        target_link_libraries(engine winnow::kernels)""")
    absent = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("gRPC", "Protobuf")]
    output_of("cmake", "-B", "build", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}", *absent)
    output_of("cmake", "--build", "build")
    assert output_of("build/engine") == LIBRARY_EXAMPLE_OUTPUT


def alone(*arguments):
    """The installed command, which can find no server but its own."""
    return subprocess.check_output(
        ["venv/bin/winnow", *arguments], env=NO_SERVER_ON_PATH, text=True
    )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip(address, source, tmp_path):
    (package,) = ROOT.glob("dist/*.whl") if source == "wheel" else [f"git+file://{ROOT}"]
    output_of(ROOT / ".venv/bin/python", "-m", "venv", "venv")
    output_of("venv/bin/pip", "install", package)
    assert output_of("venv/bin/python", "examples/decode.py", address) == EXAMPLE_OUTPUT
    assert "serving" in output_of("venv/bin/winnow", "status", f"--server={address}")
    assert alone("--version").startswith("winnow 0.")
    assert "16 of 16" in alone("demo", "--tokens=20000")
    line = ["venv/bin/winnow", "serve", f"--listen=unix:{tmp_path}/socket", "--metrics_listen="]
    with subprocess.Popen(line, env=NO_SERVER_ON_PATH) as server:
        try:
            eventually((tmp_path / "socket").exists)
            assert "serving" in alone("status", f"--server=unix:{tmp_path}/socket")
        finally:
            server.terminate()
    assert server.returncode == 0
    if source == "wheel":
        (extension,) = tmp_path.glob("venv/lib/*/site-packages/winnow/_native*.so")
        assert system_libraries(extension, tmp_path) <= {
            "libc",
            "libm",
            "libz",
            "libgcc_s",
            "libstdc++",
        }
        # The libraries that it brings get along with grpcio's.
        output_of("venv/bin/pip", "install", "grpcio", "protobuf")
        program = (
            "import grpc, google.protobuf.descriptor_pb2\n" + Path("examples/decode.py").read_text()
        )
        assert output_of("venv/bin/python", "-c", program, address) == EXAMPLE_OUTPUT

    # PyTorch is large, so this borrows the checkout's.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert output_of("venv/bin/python", "examples/library.py") == LIBRARY_EXAMPLE_OUTPUT
    (kernels,) = packages.glob("winnow/_kernels*.so")
    assert b"NarrowAttention" in kernels.read_bytes(), "nvcc should have built the CUDA kernels"
    assert "sampled" in alone(
        *["evaluate", "--context=1024", "--steps=8", "--passkeys=0", "--codes=0"], "--budget=256"
    )
