"""A conversation about a text. Each turn is added to the KV cache, and nothing is read twice."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, TextStreamer

import winnow
from winnow.commands import models
from winnow.commands.shared import connected_if_given, describe_saving
from winnow.transformers import attach
from winnow.transformers.interfaces import CACHE_ARGUMENT

# The text leaves this much of the context for the turns, or a quarter if that is less.
_TURNS_TOKENS = 4096
_SLOT = "\ue000"


class Format(NamedTuple):
    """What stands before, between and after the parts of a conversation."""

    before_text: str
    before_first_question: str
    after_first_question: str
    before_question: str  # It ends the answer before.
    after_question: str

    @staticmethod
    def of(tokenizer: Any) -> "Format":
        if tokenizer.chat_template is None:
            ask, answer = "\n\nQuestion: ", "\nAnswer:"
            return Format(tokenizer.bos_token or "", ask, answer, ask, answer)

        def around_slots(*contents: str) -> list[str]:
            roles = ["user", "assistant", "user"]
            turns = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
            words = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
            return list(words.split(_SLOT))

        before_text, after_first = around_slots(_SLOT)
        return Format(before_text, "\n\n", after_first, *around_slots("Text", _SLOT, _SLOT)[1:])


class _Printer(TextStreamer):
    """It also notes when each token came."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._times: list[float] = []

    def put(self, value: Any) -> None:
        self._times.append(time.perf_counter())
        super().put(value)  # type: ignore[no-untyped-call]

    def speed(self) -> str:
        asked, first, *rest = self._times
        rate = f", then {len(rest) / (rest[-1] - first):.1f} tokens/s" if rest else ""
        return f"first token in {first - asked:.2f} s{rate}"


class Conversation:
    """The model must be attached."""

    def __init__(self, tokenizer: Any, model: Any, limit: int) -> None:
        self._tokenizer, self._model, self._limit = tokenizer, model, limit
        self._format = Format.of(tokenizer)
        self._around = self._format.before_first_question, self._format.after_first_question
        self._cache = DynamicCache(config=model.config)
        self.ids: list[int] = []

    def read(self, text: str) -> None:
        room = self._limit - min(_TURNS_TOKENS, self._limit // 4)
        text = models.cut_to_fit(self._tokenizer, text, room)
        self.ids = self._encode(self._format.before_text + text)
        if self.ids:
            self._model(self._tensor(self.ids), logits_to_keep=1, **{CACHE_ARGUMENT: self._cache})

    def answer(self, question: str, most_tokens: int) -> str:
        """Prints the answer as it comes, and returns how fast that was."""
        ids = self.ids + self._encode(question.join(self._around))
        if len(ids) >= self._limit:
            raise winnow.InvalidArgumentError(
                f"with that question the chat has {len(ids)} tokens, and the limit is {self._limit}"
            )
        inputs, printer = self._tensor(ids), _Printer(self._tokenizer)
        output = self._model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=min(most_tokens, self._limit - len(ids)),
            do_sample=False,
            streamer=printer,
            **{CACHE_ARGUMENT: self._cache},
        )
        self.ids = output[0].tolist()
        # The last token is not in the cache yet. If it ends the answer, the format does that too.
        if self.ids[-1] in torch.tensor(self._model.generation_config.eos_token_id or []):
            self.ids.pop()
        self._around = self._format.before_question, self._format.after_question
        return printer.speed()

    def _encode(self, words: str) -> list[int]:
        return list(self._tokenizer(words, add_special_tokens=False, verbose=False).input_ids)

    def _tensor(self, ids: list[int]) -> torch.Tensor:
        return torch.tensor([ids], device=self._model.device)


@torch.inference_mode()
def converse(
    name: str,
    text: str,
    selection: winnow.Selection,
    tokens: int,
    answer_tokens: int,
    server: str | None,
) -> None:
    """Takes its questions from the standard input."""
    tokenizer, model = models.load(name)
    with connected_if_given(server) as client, attach(model, client, selection) as attached:
        print(f"Winnow on {models.device_name(model, client)}. Reading the text...", flush=True)
        conversation = Conversation(tokenizer, model, min(tokens, models.longest_context(model)))
        began = time.perf_counter()
        conversation.read(text)
        print(f"Read {len(conversation.ids):,} tokens in {time.perf_counter() - began:.1f} s.")
        for question in _questions():
            attached.bytes_read = attached.dense_bytes = 0
            try:
                speed = conversation.answer(question, answer_tokens)
            except winnow.InvalidArgumentError as error:
                print(f"[Not asked: {error}]")
                continue
            print(f"[{speed}; saved {describe_saving(attached.bytes_read, attached.dense_bytes)}]")


def _questions() -> Iterator[str]:
    while True:
        try:
            question = input("\n> ").strip()
        except EOFError:
            return
        if question:
            yield question
