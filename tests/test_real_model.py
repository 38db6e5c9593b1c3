"""`winnow evaluate` and `winnow demo --model`, on SmolLM2-135M-Instruct."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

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
    assert sketch["mass_error"] < 0.05
    assert sampled["kl"] < sketch["kl"] / 2
    assert sampled["mass_error"] < 0.05
    for task in ("numbers_nll", "hex_nll"):
        assert sampled[task] < sketch[task] < recent[task]
    assert early["read"] < sketch["read"] < 0.16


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


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--selector=best", "--selector is 'best', and must be one of sketch, mean"),
        ("--method=all", "--method is 'all', and must be one of sample, blocks"),
        ("--context=9000", "--context is 9000, and the model's limit is 8192"),
        (f"--text={Path(__file__)}", "test_real_model.py has only"),
    ],
)
def test_bad_options(tmp_path, option, message):
    assert message in winnow("evaluate", f"--output={tmp_path}", option, status=1)
