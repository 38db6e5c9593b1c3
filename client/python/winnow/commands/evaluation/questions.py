"""A model answers a user's questions about their text, under every setting."""

import copy
import dataclasses
import itertools
import json
import re
import unicodedata
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from winnow.client import Client
from winnow.commands import models
from winnow.commands.evaluation.probe import Bench, Setting
from winnow.commands.evaluation.question_files import Question
from winnow.commands.evaluation.report import Row, lead_cells
from winnow.commands.shared import table
from winnow.errors import InvalidArgumentError
from winnow.transformers.interfaces import CACHE_ARGUMENT

# What a reply may have beyond the longest answer.
_SPARE_TOKENS = 48


@torch.inference_mode()
def ask(
    model: Any,
    tokenizer: Any,
    client: Client | None,
    text: str,
    questions: list[Question],
    others: list[Setting],
) -> list[Row]:
    """A row for each setting, with the dense one first. The text is read once."""
    prompts = [models.question_prompt(tokenizer, text, one.text) for one in questions]
    room = _SPARE_TOKENS + max(len(tokenizer.tokenize(x)) for one in questions for x in one.answers)
    if (longest := max(map(len, prompts)) + room) > (limit := models.longest_context(model)):
        raise InvalidArgumentError(
            f"--text has {longest} tokens with a question and its reply, "
            f"and the model's limit is {limit}"
        )
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    shared = [tokens[0] for tokens in itertools.takewhile(lambda x: len(set(x)) == 1, columns)]
    settings, rows = [Setting("dense"), *others], {}
    with tqdm(total=len(settings) * len(prompts), unit="question") as progress:
        for setting, probe, stored in Bench(model, client, settings).each_setting(
            torch.tensor(shared)
        ):
            probe.start(setting, audited=False)
            replies = []
            for prompt in prompts:
                replies.append(_reply(model, tokenizer, prompt, copy.deepcopy(stored), room))
                progress.update()
            right = [is_right(*pair) for pair in zip(replies, questions, strict=True)]
            read = probe.bytes_read / probe.dense_bytes if probe.dense_bytes else 1.0
            rows[setting] = dataclasses.asdict(setting) | {
                "read": read,
                "replies": replies,
                "right": right,
            }
    return [rows[setting] for setting in settings]


def _reply(model: Any, tokenizer: Any, prompt: list[int], cache: object, room: int) -> str:
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=room,
        do_sample=False,
        **{CACHE_ARGUMENT: cache},
    )
    return str(tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)).strip()


def is_right(reply: str, question: Question) -> bool:
    """Whether it holds an answer's words in order, whatever their case and punctuation."""

    def words(text: str) -> str:
        folded = unicodedata.normalize("NFKC", text).casefold()
        # Scripts that put no spaces between words are compared by character.
        return " ".join(
            re.findall(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+", folded)
        )

    return any(
        f" {words(one)} " in f" {words(reply)} " if words(one) else one in reply
        for one in question.answers
    )


def write(folder: Path, about: dict[str, Any], questions: list[Question], rows: list[Row]) -> str:
    """Writes questions.md and questions.json, and returns the table."""
    lines = [["selection", "budget", "bytes read", "right", "same reply as dense"]]
    for row in rows:
        same = sum(a == b for a, b in zip(row["replies"], rows[0]["replies"], strict=True))
        lines.append(
            [*lead_cells(row), *(f"{n} of {len(questions)}" for n in (sum(row["right"]), same))]
        )
    asked = [{"question": one.text, "answer": one.answers} for one in questions]
    whole = json.dumps(about | {"questions": asked, "results": rows}, indent=2, ensure_ascii=False)
    (folder / "questions.json").write_text(whole + "\n", encoding="utf-8")
    summary = table(lines)
    (folder / "questions.md").write_text(summary + "\n", encoding="utf-8")
    return summary
