"""Times transformers' `generate` with stock attention and inside `attach`."""

import copy
import itertools
import statistics
import time
from typing import Annotated, Any

import torch
import transformers
import typer

from winnow.commands import models
from winnow.commands.shared import table
from winnow.transformers import attach
from winnow.transformers.interfaces import CACHE_ARGUMENT

TOKENS = 32
ROUNDS = 3


def llama_8b_config() -> Any:
    return transformers.AutoConfig.for_model(
        "llama",
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        vocab_size=128_256,
        intermediate_size=14_336,
        num_key_value_heads=8,
        max_position_embeddings=2**18,
    )


def llama_8b() -> Any:
    """Llama 3.1 8B's shape, with random weights."""
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(llama_8b_config()).eval()


def random_cache(model: Any, context: int) -> Any:
    """What a prompt of that length would leave, but for its numbers."""
    cache = model(torch.zeros(1, 1, dtype=torch.long, device=model.device))[CACHE_ARGUMENT]
    for layer in cache.layers:
        shapes = [(*x.shape[:2], context - 1, x.shape[3]) for x in (layer.keys, layer.values)]
        layer.update(*(layer.keys.new_empty(shape).normal_() for shape in shapes))
    return cache


def token_seconds(model: Any, cache: Any) -> float:
    """The mean over generated tokens. The first is left out, since it is the prompt's."""
    ids = torch.zeros(1, cache.get_seq_length() + 1, dtype=torch.long, device=model.device)
    times = []

    def note_time(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    lengths = dict.fromkeys(["min_new_tokens", "max_new_tokens"], TOKENS + 2)
    options = {"attention_mask": torch.ones_like(ids), CACHE_ARGUMENT: cache, "do_sample": False}
    model.generate(ids, logits_processor=[note_time], **options, **lengths)
    return statistics.fmean(b - a for a, b in itertools.pairwise(times[1:]))


@torch.inference_mode()
def main(
    model: Annotated[
        str | None, typer.Option(help="The default is Llama 3.1 8B's shape, on a GPU.")
    ] = None,
    context: Annotated[list[int], typer.Option(min=2, help="May be repeated.")] = [2048, 131_072],  # noqa: B006
) -> None:
    """Milliseconds per token at batch 1, in the median of rounds that alternate between the two."""
    network = llama_8b() if model is None else models.load(model)[1]
    rows = [["context", "stock", "Winnow", "speed-up"]]
    for length in context:
        cache, rounds, scales = random_cache(network, length), [], None
        for _ in range(ROUNDS):
            stock = token_seconds(network, copy.deepcopy(cache))
            with attach(network, channel_scales=scales) as attached:
                rounds.append((stock, token_seconds(network, copy.copy(cache))))
                scales = attached.channel_scales
        stock, own = map(statistics.median, zip(*rounds, strict=True))
        rows.append(
            [f"{length:,}", f"{1e3 * stock:.1f}", f"{1e3 * own:.1f}", f"{stock / own:.2f}×"]
        )
    print(f"{models.device_name(network, None)}, {network.dtype}\n\n{table(rows)}")


if __name__ == "__main__":
    typer.run(main)
