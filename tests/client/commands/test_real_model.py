"""`winnow evaluate`, `winnow chat` and `winnow demo --model`, on SmolLM2-135M-Instruct."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from winnow import LocalServer
from winnow.commands import models
from winnow.commands.conversation import Conversation
from winnow.commands.shared import DEFAULT_MODEL, read_text
from winnow.transformers import attach

pytestmark = pytest.mark.model


def winnow(*arguments, status=0, typed=None):
    run = subprocess.run(
        [sys.executable, "-m", "winnow.cli", *arguments],
        capture_output=True,
        text=True,
        input=typed,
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


def test_a_chat_answers_as_the_whole_conversation_would_and_reads_the_text_once(capsys):
    tokenizer, model = models.load(DEFAULT_MODEL)
    text, questions = (
        "The captain's dog is Biscuit. The cook is Ada.",
        ["Who cooks?", "And the dog?"],
    )
    turns, fed = [], []
    with torch.no_grad(), attach(model):
        chat = Conversation(tokenizer, model, 1024)
        chat.read(text)
        model.get_input_embeddings().register_forward_hook(
            lambda _, x, __: fed.append(x[0].numel())
        )
        read = len(chat.ids)
        for question in questions:
            chat.answer(question, 24)
            turns.append(
                {"role": "user", "content": question if turns else f"{text}\n\n{question}"}
            )
            turns.append({"role": "assistant", "content": capsys.readouterr().out[:-1]})
    assert len(chat.ids) - read - sum(fed) in (0, 1)
    assert tokenizer.apply_chat_template(turns, tokenize=False).startswith(
        tokenizer.decode(chat.ids)
    )


def test_the_chat_command(tmp_path):
    manual = read_text(None)
    (tmp_path / "text").write_text(f"The name of the captain's dog is Biscuit.\n{manual[:9000]}")
    options = f"--text={tmp_path}/text", "--tokens=1024", "--budget=256", "--answer-tokens=16"
    questions = f"What is the name of the captain's dog?\r\n\n{'why ' * 400}\nThanks.\n"
    printed = winnow("chat", DEFAULT_MODEL, *options, typed=questions)
    assert "of which the first 768 fit" in printed
    assert "Biscuit" in printed
    assert "[Not asked: with that question the chat has" in printed
    savings = re.findall(r"tokens/s; saved [\d.]+MB \((\d+)%\)\]", printed)
    assert len(savings) == 2
    assert all(60 < int(share) < 75 for share in savings)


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
