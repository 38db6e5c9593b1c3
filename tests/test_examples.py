"""The examples and the demo, run as a user would."""

import re
import subprocess
import sys
from pathlib import Path

import winnow

ROOT = Path(__file__).parent.parent
EXPECTED = "20008 tokens; the last step read 7% of the cache\n"


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_python_example(server, client):
    assert run(sys.executable, ROOT / "examples" / "decode.py", server.address) == EXPECTED


def test_the_cpp_example(server, client):
    assert run("winnow-example", server.address) == EXPECTED


def test_the_cpp_example_of_operators(start_server):
    output = run("winnow-operators-example", start_server().address)
    assert output.split() == ["1", "0.5", "0.5", "1", "0.5", "0.5"]


def test_the_operators_page_runs(ops, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/operators.md").read_text(), re.DOTALL)
    names = {"ops": ops}
    exec("".join(blocks).replace("ops = winnow.connect().ops", ""), names)
    assert names["parameter"].grad.shape == (64, 32, 32)
    names.clear()


def test_the_installed_cmake_package(tmp_path):
    run("cmake", "--install", ROOT / "build", "--prefix", tmp_path)
    run(
        "cmake",
        "-S",
        ROOT / "examples",
        "-B",
        tmp_path / "build",
        "-GNinja",
        f"-DCMAKE_PREFIX_PATH={tmp_path}",
    )
    run("cmake", "--build", tmp_path / "build")
    with winnow.LocalServer(device="cpu") as server:
        assert run(tmp_path / "build" / "winnow-example", server.address) == EXPECTED


def test_the_demo_needs_no_pytorch():
    program = "import sys; sys.modules['torch'] = None; from winnow.cli import main; main()"
    output = run(sys.executable, "-c", program, "demo", "--tokens=20000")
    dense, sparse = re.findall(r"16 of 16 \| +([\d.]+)% \| +([\d.]+) MB", output)
    assert float(dense[0]) < 1
    assert float(sparse[0]) < 5
    assert float(sparse[1]) < float(dense[1]) / 6
