"""What a model is asked to predict: the end of a text, and codes that it was told."""

import itertools
import random
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from winnow.commands.shared import read_text
from winnow.errors import InvalidArgumentError

KEYS_PER_HAYSTACK = 16
# The tasks whose whole context is codes: their characters, and how many make a code.
CODES = {"numbers": ("0123456789", 7), "hex": ("0123456789abcdef", 18)}
RETRIEVALS = ("passkey", *CODES)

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
        name: The text's, or one of RETRIEVALS.
        prompt: [tokens].
        continuations: [rows, tokens], padded on the right with -1.
        graded: bool [rows, tokens]: the tokens whose prediction counts. Never the first.
        retrieves: Whether each row asks for a code.
    """

    name: str
    prompt: torch.Tensor
    continuations: torch.Tensor
    graded: torch.Tensor
    retrieves: bool = False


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
    tasks = []
    for first, text in zip(range(0, keys, KEYS_PER_HAYSTACK), itertools.cycle(texts)):
        names = seeded.sample(_NAMES.split(), min(KEYS_PER_HAYSTACK, keys - first))
        questions = [_QUESTION.format(name) for name in names]
        facts = [f"{question} {seeded.randrange(10_000, 100_000)}" for question in questions]
        planted = [_encode(tokenizer, f"{fact}.\n") for fact in facts]
        room = context - _QUESTION_ROOM - sum(map(len, planted))
        if room < len(planted):
            raise InvalidArgumentError(
                f"--context is {context}, and must be at least {context - room + len(planted)} "
                f"to hold {len(planted)} passkeys"
            )
        filler = torch.tensor(text[:room]).tensor_split(len(planted) + 1)
        pieces = zip(filler, map(torch.tensor, planted), strict=False)
        prompt = torch.cat([*itertools.chain.from_iterable(pieces), filler[-1]])
        tasks.append(_retrieval("passkey", tokenizer, prompt, questions, facts))
    return tasks


def code_task(name: str, tokenizer: Any, context: int, count: int) -> Task:
    """A context of nothing but named codes of one kind, and questions about some at even depths."""
    seeded, (characters, length) = random.Random(0), CODES[name]
    # Owners that shared their words would be too alike for even a dense model to tell apart.
    words = sorted(set(re.findall(r"\b[a-z]{4,}\b", read_text(None).lower())))
    owners = (" ".join(seeded.sample(words, 3)) for _ in itertools.count())
    questions, facts = [], []
    prompt: list[int] = []
    for owner in owners:
        question = _QUESTION.format(owner)
        fact = f"{question} {''.join(seeded.choices(characters, k=length))}"
        line = _encode(tokenizer, f"{fact}.")
        if len(prompt) + len(line) > context - 2 * _QUESTION_ROOM:
            break
        questions.append(question)
        facts.append(fact)
        prompt += line
    if count > len(facts):
        raise InvalidArgumentError(f"--codes is {count}, and --context holds only {len(facts)}")
    asked = [(2 * nth + 1) * len(facts) // (2 * count) for nth in range(count)]
    chosen = ([every[i] for i in asked] for every in (questions, facts))
    return _retrieval(name, tokenizer, torch.tensor(prompt), *chosen)


def _encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False).input_ids)


def _retrieval(
    name: str, tokenizer: Any, prompt: torch.Tensor, questions: list[str], facts: list[str]
) -> Task:
    """Each fact is its question and the answer."""
    rows = pad_sequence([torch.tensor(_encode(tokenizer, fact)) for fact in facts], True, -1)
    asked = torch.tensor([len(_encode(tokenizer, question)) for question in questions])
    answers = (torch.arange(rows.shape[1]) >= asked[:, None]) & (rows >= 0)
    return Task(name, prompt, rows, answers, retrieves=True)
