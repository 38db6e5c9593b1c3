"""`winnow evaluate` and `winnow demo --model`, on SmolLM2-135M-Instruct."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from winnow import LocalServer
from winnow.commands.shared import DEFAULT_MODEL, read_text

pytestmark = pytest.mark.model


def winnow(*arguments, status=0):
    run = subprocess.run(
        [sys.executable, "-m", "winnow.cli", *arguments], capture_output=True, text=True
    )
    assert run.returncode == status, run.stderr
    return run.stderr if status else run.stdout


def test_a_short_evaluation(tmp_path):
    text = tmp_path / "ein Text.txt"
    text.write_text(read_text(None)[:20_000], encoding="utf-8-sig", newline="\r\n")
    options = ["--context=2048", "--steps=64", "--passkeys=8", "--codes=4", "--budget=256"]
    printed = winnow("evaluate", f"--text={text}", f"--output={tmp_path}", *options)
    assert (tmp_path / "quality.md").read_text() in printed
    assert (tmp_path / "quality.png").read_bytes().startswith(b"\x89PNG")

    results = json.loads((tmp_path / "quality.json").read_text())["results"]
    dense, sampled, sketch, mean, min_max, recent, early = results
    print(printed)
    assert (dense["kl"], dense["agreement"], dense["read"]) == (0, 1, 1)
    assert sketch["kl"] < min(0.05, mean["kl"], min_max["kl"], recent["kl"] / 2)
    assert sketch["passkey_nll"] < dense["passkey_nll"] + 1.5
    assert recent["passkey_nll"] > dense["passkey_nll"] + 5
    assert sampled["kl"] < sketch["kl"] / 2
    assert 0.5 < sampled["accepted"] <= 1
    for task in ("numbers_nll", "hex_nll"):
        assert sampled[task] < sketch[task] < recent[task]
    assert early["read"] < sketch["read"] < 0.16


def test_a_server_also_reports_its_estimates_of_mass(tmp_path):
    options = [
        "--context=2048",
        "--steps=64",
        "--passkeys=0",
        "--codes=0",
        "--budget=256",
        "--mass=0",
    ]
    with LocalServer(memory="1GiB") as server:
        winnow(
            "evaluate",
            f"--server={server.address}",
            f"--output={tmp_path}",
            "--selector=sketch",
            *options,
        )
    _, sampled, blocks = json.loads((tmp_path / "quality.json").read_text())["results"]
    assert max(sampled["mass_error"], blocks["mass_error"]) < 0.05


def test_a_users_own_questions(tmp_path):
    manual, text, questions = read_text(None), tmp_path / "text", tmp_path / "questions.csv"
    text.write_text(
        f"{manual[:900]}\nThe name of the captain's dog is Biscuit.\n{manual[900:3500]}"
    )
    questions.write_text(
        "question,answer\nWhat is the name of the captain's dog?,biscuit\n"
        "What is his cat called?,Tom\n"
    )
    options = [f"--text={text}", f"--questions={questions}", f"--output={tmp_path}", "--fp8"]
    printed = winnow(
        "evaluate", *options, "--budget=256", "--selector=sketch", "--method=sample", "--mass=0"
    )
    assert (tmp_path / "questions.md").read_text() in printed
    dense, fp8, sampled = json.loads((tmp_path / "questions.json").read_text())["results"]
    assert dense["right"] == fp8["right"] == sampled["right"] == [True, False]
    assert sampled["read"] < 0.5


def test_the_demo_answers_from_far_back(tmp_path):
    text = tmp_path / "text"
    manual = read_text(None)
    text.write_text(
        f"{manual[:900]}\nThe name of the captain's dog is Biscuit.\n{manual[900:9000]}"
    )
    question = "What is the name of the captain's dog?"
    printed = winnow(
        "demo",
        f"--model={DEFAULT_MODEL}",
        f"--text={text}",
        f"--question={question}",
        "--tokens=1024",
        "--budget=256",
    )
    dense, sparse = printed.split("Dense:")[1].split("Sparse, 256 tokens:")
    assert "Biscuit" in dense
    assert "Biscuit" in sparse


def test_the_manuals_programs(tmp_path):
    """The last one runs in a process of its own, as on the next day."""
    manual = (Path(__file__).parents[1] / "docs" / "transformers.md").read_text()
    first, save, load = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    opening, _, generating = f"long_text = {read_text(None)[:600]!r}\n{first}".partition(
        "with attach"
    )
    stock = """
whole = torch.cat([inputs.input_ids, ids], 1)
expected = model.generate(whole, attention_mask=mask, max_new_tokens=16)[0, whole.shape[1] :]
print(output[0, ids.shape[1] :].tolist() == expected.tolist())"""
    for program in (f"with attach{generating}{save}", load + stock):
        command = [sys.executable, "-c", opening + program]
        printed = subprocess.check_output(command, text=True, cwd=tmp_path)
    assert printed.endswith("True\n")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--selector=best", "--selector is 'best', and must be one of sketch, mean"),
        ("--method=all", "--method is 'all', and must be one of sample, blocks"),
        (f"--questions={Path(__file__)}", "--questions needs the --text"),
        ("--context=9000", "--context is 9000, and the model's limit is 8192"),
        (f"--text={Path(__file__)}", "test_real_model.py has only"),
    ],
)
def test_bad_options(tmp_path, option, message):
    assert message in winnow("evaluate", f"--output={tmp_path}", option, status=1)
