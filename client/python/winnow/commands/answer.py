"""A real model answers a question about a long text, with its KV cache in Winnow."""

import copy
import time

import torch
from transformers import TextStreamer

import winnow
from winnow.commands import models
from winnow.commands.shared import connected_if_given
from winnow.transformers import attach
from winnow.transformers.interfaces import CACHE_ARGUMENT

ANSWER_TOKENS = 64


@torch.inference_mode()
def answer(
    name: str, text: str, question: str, tokens: int, budget: int, server: str | None
) -> None:
    """Prints the model's answer with dense attention and with sparse."""
    tokenizer, model = models.load(name)
    limit = min(tokens, models.longest_context(model))
    # A few are spare, since text that was cut may split into tokens differently.
    room = limit - ANSWER_TOKENS - len(models.question_prompt(tokenizer, "", question)) - 8
    if room < 1:
        raise winnow.InvalidArgumentError(f"--question leaves none of {limit} tokens for the text")
    text = models.cut_to_fit(tokenizer, text, room)
    ids = torch.tensor([models.question_prompt(tokenizer, text, question)], device=model.device)

    with (
        connected_if_given(server) as client,
        attach(model, client) as attached,
    ):
        print(
            f"Winnow on {models.device_name(model, client)}. Reading {ids.shape[1]:,} tokens...",
            flush=True,
        )
        prompt = model(ids[:, :-1], logits_to_keep=1)[CACHE_ARGUMENT]
        print(f"\nQuestion: {question}")
        sparse = winnow.Selection(budget=budget)
        for label, selection in [("Dense", winnow.DENSE), (f"Sparse, {budget:,} tokens", sparse)]:
            print(f"\n{label}: ", end="")
            attached.selection, attached.bytes_read = selection, 0
            began = time.perf_counter()
            output = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=ANSWER_TOKENS,
                do_sample=False,
                streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
                **{CACHE_ARGUMENT: copy.deepcopy(prompt)},
            )
            count = output.shape[1] - ids.shape[1]
            seconds = (time.perf_counter() - began) / count
            megabytes = attached.bytes_read / count / 1e6
            print(f"[{megabytes:,.1f} MB read and {seconds * 1e3:.0f} ms per token]")
