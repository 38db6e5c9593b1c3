"""The examples and the demo, run as a user would."""

import re
import subprocess
import sys

from harness import EXAMPLE_OUTPUT, LIBRARY_EXAMPLE_OUTPUT, ROOT, output_of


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


def test_the_example_of_plain_grpc(server, client, tmp_path):
    """With the manual's own commands."""
    (commands,) = re.findall(
        r"```sh\n(pip install grpcio.*?)```", (ROOT / "docs/clients.md").read_text(), re.S
    )
    for name in ("proto", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    script = commands.split("\n", 1)[1].replace("127.0.0.1:50051", server.address)
    script = script.replace("python ", f"{sys.executable} ")
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, text=True)
    assert printed == "20003 tokens; output (1, 8, 64); read 14%\n"


def test_the_demo_needs_no_pytorch():
    program = "import sys; sys.modules['torch'] = None; from winnow.cli import main; main()"
    output = output_of(sys.executable, "-c", program, "demo", "--tokens=20000")
    dense, sparse = re.findall(r"16 of 16 \| +([\d.]+)% \| +([\d.]+) MB", output)
    assert float(dense[0]) < 1
    assert float(sparse[0]) < 5
    assert float(sparse[1]) < float(dense[1]) / 6
