"""What a model is asked to predict: the end of a text, and numbers planted in one."""

import itertools
import random
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from winnow.errors import InvalidArgumentError

KEYS_PER_HAYSTACK = 16

_NAMES = """amber anchor autumn badger bamboo basket candle castle cherry copper desert dolphin
eagle falcon forest garden glacier harbor island jungle lantern lemon marble meadow needle orchid
pepper rabbit river silver thunder violin"""
_QUESTION = "\nThe secret code of the {} is"
# A question and its answer take fewer tokens than this.
_QUESTION_ROOM = 32


@dataclass(frozen=True)
class Task:
    """A prompt, and continuations of it whose tokens are each fed as one sparse step.

    Attributes:
        name: The text's, or None for passkeys.
        prompt: [tokens].
        continuations: [rows, tokens], padded on the right with -1.
        graded: bool [rows, tokens]: the tokens whose prediction counts. Never the first.
    """

    name: str | None
    prompt: torch.Tensor
    continuations: torch.Tensor
    graded: torch.Tensor


def text_task(name: str, ids: list[int], context: int, steps: int) -> Task:
    """The last `steps` predictions within the text's first `context` tokens."""
    if len(ids) < context:
        raise InvalidArgumentError(f"--context is {context}, and {name} has only {len(ids)} tokens")
    if steps > context - 2:
        raise InvalidArgumentError(f"--steps is {steps}, and must be at most {context - 2}")
    prompt, rest = torch.tensor(ids[:context]).split([context - steps - 1, steps + 1])
    return Task(name, prompt, rest[None], torch.arange(steps + 1)[None] > 0)


def passkey_tasks(tokenizer: Any, texts: list[list[int]], context: int, keys: int) -> list[Task]:
    """Five-digit codes at even depths of the texts, taken in turn, and a question for each."""
    seeded = random.Random(0)

    def encode(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False).input_ids)

    tasks = []
    for first, text in zip(range(0, keys, KEYS_PER_HAYSTACK), itertools.cycle(texts)):
        names = seeded.sample(_NAMES.split(), min(KEYS_PER_HAYSTACK, keys - first))
        questions = [_QUESTION.format(name) for name in names]
        facts = [f"{question} {seeded.randrange(10_000, 100_000)}" for question in questions]
        planted = [encode(f"{fact}.\n") for fact in facts]
        room = context - _QUESTION_ROOM - sum(map(len, planted))
        if room < len(planted):
            raise InvalidArgumentError(
                f"--context is {context}, and must be at least {context - room + len(planted)} "
                f"to hold {len(planted)} passkeys"
            )
        filler = torch.tensor(text[:room]).tensor_split(len(planted) + 1)
        pieces = zip(filler, map(torch.tensor, planted), strict=False)
        prompt = torch.cat([*itertools.chain.from_iterable(pieces), filler[-1]])

        rows = pad_sequence([torch.tensor(encode(fact)) for fact in facts], True, -1)
        asked = torch.tensor([len(encode(question)) for question in questions])
        answers = (torch.arange(rows.shape[1]) >= asked[:, None]) & (rows >= 0)
        tasks.append(Task(None, prompt, rows, answers))
    return tasks
