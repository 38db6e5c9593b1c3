"""Every page's Python samples run as they stand, one after another, as one program.

Most shell samples need a GPU, a cluster or an hour, so only their flags are checked.
"""

import re
import subprocess
import sys

import pytest

import winnow
from harness import ROOT, output_of
from winnow.commands.shared import read_text

ADDRESS = re.compile(r"[\w.-]+:50051")
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def samples_of(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


PAGES = [
    pytest.param(
        page, id=page.stem, marks=[pytest.mark.model] * ("from_pretrained" in "".join(samples))
    )
    for page in MANUAL
    if (samples := samples_of(page))
]


@pytest.fixture(scope="module")
def servers():
    flags = {"device": "cpu", "memory": "1GiB", "host_memory": "256MiB"}
    with winnow.LocalServer(**flags) as first, winnow.LocalServer(**flags) as second:
        yield first.address, second.address


@pytest.fixture
def run(servers, tmp_path):
    """In a folder that has the files which the samples name, and with servers of the test's own."""
    (tmp_path / "book.txt").write_text(read_text(None)[:600])
    (tmp_path / "token").write_text("t" * 16)

    def run_program(program):
        assert "connect()" not in program
        addresses = list(dict.fromkeys(ADDRESS.findall(program)))
        program = ADDRESS.sub(lambda found: servers[addresses.index(found[0]) % 2], program)
        return subprocess.check_output([sys.executable, "-c", program], text=True, cwd=tmp_path)

    return run_program


@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs_and_prints_what_it_says(run, page):
    program = "".join(samples_of(page))
    printed = run(program).splitlines()
    assert printed
    for promised in re.findall(r"print\(.*\)  # Prints (.+)", program):
        assert promised in printed


@pytest.mark.model
def test_a_saved_text_answers_in_another_process_as_stock_attention_does(run):
    first, save, load = samples_of(ROOT / "docs/transformers.md")
    opening = first.partition("with attach")[0]
    stock = """
whole = torch.cat([inputs.input_ids, ids], 1)
expected = model.generate(whole, attention_mask=mask, max_new_tokens=16)[0, whole.shape[1] :]
print(output[0, ids.shape[1] :].tolist() == expected.tolist())"""
    run(opening + save)
    assert run(opening + load + stock).endswith("True\n")


def test_the_admins_commands_run():
    (script,) = samples_of(ROOT / "docs/fleets.md", "sh")
    with winnow.LocalServer(device="cpu", memory="64MiB") as server:
        assert "serving" in output_of("bash", "-ec", ADDRESS.sub(server.address, script))


@pytest.mark.parametrize(
    "command", ["winnow serve", "winnow chat", "winnow demo", "winnow evaluate", "winnow-load"]
)
def test_a_command_has_the_flags_that_samples_give_it(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    script = "".join(sample for page in MANUAL for sample in samples_of(page, "sh"))
    arguments = " ".join(re.findall(rf"{command} (.*)", script.replace("\\\n", "")))
    used = set(re.findall(r"--[\w-]+", arguments))
    shown = subprocess.run([*command.split(), "--help"], capture_output=True, text=True).stdout
    assert used
    assert used <= set(re.findall(r"--[\w-]+", shown))
