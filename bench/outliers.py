"""Measures what a few large channels of q or k cost a real model. It runs on either back end."""

import inspect
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any
from unittest.mock import patch

import typer
from torch import Tensor

from winnow.commands import models
from winnow.commands.evaluation import tasks, trials
from winnow.commands.evaluation.probe import Setting
from winnow.commands.shared import DEFAULT_MODEL, read_text, table

CHANNELS = [9, 27, 41, 59]
# A factor for the keys, which the queries undo, and a bias. Neither changes what the model gives.
CASES = {
    "As it is": (1, 0),
    "Keys × 5": (5, 0),
    "Keys × 20": (20, 0),
    "Queries × 8, and a key bias of 30": (1 / 8, 30),
}

Rotation = Callable[..., tuple[Tensor, Tensor]]


def distorted(rotate: Rotation, factor: float, bias: float) -> Rotation:
    def run(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        q, k = rotate(*arguments, **options)
        q[..., CHANNELS] /= factor
        k[..., CHANNELS] = k[..., CHANNELS] * factor + bias
        return q, k

    return run


def main(
    text: Annotated[list[Path], typer.Option(exists=True, help="May be repeated.")],
    model: str = DEFAULT_MODEL,
    context: int = 8192,
    steps: int = 512,
    budget: int = 2048,
) -> None:
    """KL from dense with sampling, once four channels of every head are changed after RoPE."""
    tokenizer, network = models.load(model, float32=True)
    ids = {str(path): tokenizer(read_text(path), verbose=False).input_ids for path in text}
    work = [tasks.text_task(name, tokens, context, steps) for name, tokens in ids.items()]
    source: Any = inspect.getmodule(network)
    setting = Setting("sketch", budget, method="sample")
    rows = [["channels", "KL"]]
    for name, case in CASES.items():
        rotate = distorted(source.apply_rotary_pos_emb, *case)
        with patch.object(source, "apply_rotary_pos_emb", rotate):
            samples = trials.run_trials(network, None, work, [setting])[setting]
        rows.append([name, f"{fmean(samples.kl.values()):.4f}"])
    print(table(rows))


if __name__ == "__main__":
    typer.run(main)
