"""Measures how often a real model's selected tokens are hot. It runs on either back end."""

import re
import urllib.request
from typing import Any

import torch
import typer

import winnow
from winnow.commands import models
from winnow.commands.shared import DEFAULT_MODEL, read_text
from winnow.transformers import attach
from winnow.transformers.interfaces import CACHE_ARGUMENT


def _counts(server: winnow.LocalServer) -> torch.Tensor:
    """Hits and misses."""
    with urllib.request.urlopen(f"http://{server.metrics_address}/metrics") as page:
        found = dict(re.findall(r"^winnow_hot_(\w+)_total (\S+)", page.read().decode(), re.M))
    return torch.tensor([float(found["hits"]), float(found["misses"])])


def _pool_bytes(model: Any, tokens: int) -> int:
    """A pool that holds this many tokens, with room for any representation."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(2.5 * config.num_hidden_layers * heads * dim * model.dtype.itemsize * tokens) + 2**28


@torch.inference_mode()
def main(
    model: str = DEFAULT_MODEL,
    context: int = 8192,
    budget: int = 512,
    method: str = "sample",
    hot_tokens: int = 1024,
    steps: int = 128,
) -> None:
    """Read Python's manual, the last tokens one by one, and count over the second half of those."""
    tokenizer, network = models.load(model)
    ids = torch.tensor([tokenizer(read_text(None), verbose=False).input_ids[:context]])
    ids = ids.to(network.device)
    pool = _pool_bytes(network, context + hot_tokens)
    with (
        winnow.LocalServer(memory=pool, host_memory=pool) as server,
        winnow.connect(server.address) as client,
        attach(network, client, host=True, hot_tokens=hot_tokens) as attached,
    ):
        attached.selection = winnow.Selection(budget=budget, method=method)
        history = {CACHE_ARGUMENT: network(ids[:, :-steps], logits_to_keep=1)[CACHE_ARGUMENT]}
        counts = []
        for half in ids[0, -steps:].chunk(2):
            for token in half:
                network(token.view(1, 1), **history)
            counts.append(_counts(server))
    hits, misses = counts[1] - counts[0]
    print(f"{hits / (hits + misses):.1%} of {hits + misses:,.0f} tokens were hot")


if __name__ == "__main__":
    typer.run(main)
