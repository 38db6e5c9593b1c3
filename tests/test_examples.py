"""The examples and the demo, run as a user would."""

import re
import sys
from pathlib import Path

from harness import EXAMPLE_OUTPUT, LIBRARY_EXAMPLE_OUTPUT, output_of

ROOT = Path(__file__).parent.parent


def test_the_python_example(server, client):
    assert (
        output_of(sys.executable, ROOT / "examples" / "decode.py", server.address) == EXAMPLE_OUTPUT
    )


def test_the_cpp_example(server, client):
    assert output_of("winnow-example", server.address) == EXAMPLE_OUTPUT


def test_the_librarys_examples():
    assert output_of(sys.executable, ROOT / "examples" / "library.py") == LIBRARY_EXAMPLE_OUTPUT
    assert output_of("winnow-library-example") == LIBRARY_EXAMPLE_OUTPUT


def test_the_cpp_example_of_operators(start_server):
    output = output_of("winnow-operators-example", start_server().address)
    assert output.split() == ["1", "0.5", "0.5", "1", "0.5", "0.5"]


def test_the_operators_page_runs(ops, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/operators.md").read_text(), re.DOTALL)
    names = {"ops": ops}
    exec("".join(blocks).replace("ops = winnow.connect().ops", ""), names)
    assert names["parameter"].grad.shape == (64, 32, 32)
    names.clear()


def test_the_librarys_page_runs():
    (block,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)
    names = {}
    exec(block, names)
    assert names["out"].isfinite().all()


def test_the_page_on_remote_pages_runs(server):
    text = (ROOT / "docs/remote-pages.md").read_text().replace("127.0.0.1:50051", server.address)
    names = {}
    exec(*re.findall(r"```python\n(.*?)```", text, re.DOTALL), names)
    assert names["out"].isfinite().all()


def test_the_demo_needs_no_pytorch():
    program = "import sys; sys.modules['torch'] = None; from winnow.cli import main; main()"
    output = output_of(sys.executable, "-c", program, "demo", "--tokens=20000")
    dense, sparse = re.findall(r"16 of 16 \| +([\d.]+)% \| +([\d.]+) MB", output)
    assert float(dense[0]) < 1
    assert float(sparse[0]) < 5
    assert float(sparse[1]) < float(dense[1]) / 6
