"""Times a prompt's attention, exact and sparse. docs/prefill.md has the method."""

import math
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

import peers
import report
import winnow
from layer import Layers, ints
from report import Row
from winnow import paged
from winnow.commands.shared import read_text
from workload import Heads, K, Workload, check, read_in

BAND = 128
CHECKED_BANDS = 16


def measure(work: Workload, q: Tensor, prefill: winnow.Prefill | None) -> tuple[float, float]:
    """The seconds of a step with these last queries, and the share of their keys that they read.

    Some evenly spaced bands are run again alone, for their lists. Those give the share, and the
    output is checked over them.
    """
    work.layers = 1
    layers, (context,) = Layers(work), work.contexts
    pages, first = layers.pages[0], context - len(q)

    def plan(end: int, count: int) -> paged.Plan:
        batch = layers.table, ints([end]), ints([0, count])
        options: dict[str, Any] = {"selection": winnow.DENSE, "prompts": [True], "prefill": prefill}
        return paged.plan(pages, *batch, q_heads=work.heads.q, **options)

    new = work.keys[first:context], work.values[first:context]
    step = partial(paged.step, plan(context, len(q)), pages, q, *new)
    output, read, seen = step(), 0.0, 0
    for nth in range(CHECKED_BANDS):
        rows = (2 * nth + 1) * len(q) // (2 * CHECKED_BANDS) // BAND * BAND + BAND
        own = plan(first + rows, BAND), pages, q[rows - BAND : rows]
        tokens, weights = read_in(paged.attend(*own, return_blocks=True)[1][-1])
        expected = work.attention(0, first + rows, q[rows - 1], (tokens, weights))
        check("Winnow's prefill", output[rows - 1], expected)
        read, seen = read + float((tokens >= 0).sum() / len(tokens)), seen + first + rows
    return peers.replay_seconds(step, repeats=5), read / seen


def row(case: str, theirs: float, exact: float, ours: float, read: float) -> Row:
    times = {"cuDNN": theirs, "Winnow, exact": exact, "Winnow": ours}
    return {"case": case, "keys read": f"{read:.0%}", **times, "speed-up": theirs / ours}


def exact() -> Iterator[Row]:
    """Exact prefill"""
    for case, context, tokens in [("32K", 32 * K, 32 * K), ("2K over 128K", 128 * K, 2 * K)]:
        work = Workload([context])
        q = work.q(tokens)[0]
        ours, theirs = measure(work, q, None)[0], peers.cudnn_prefill(work, q)
        yield {"case": case, "cuDNN": theirs, "Winnow": ours, "speed-up": theirs / ours}


def compare(work: Workload, q: Tensor) -> tuple[float, float, float, float]:
    theirs = peers.cudnn_prefill(work, q)
    return theirs, measure(work, q, None)[0], *measure(work, q, winnow.Prefill())


def made_up() -> Iterator[Row]:
    """Sparse prefill of 128K tokens"""
    work = Workload([128 * K])
    q = work.q(128 * K)[0]
    yield row("Even attention", *compare(work, q))
    # Every query's logits are 8 higher in a random tenth of each head's bands of keys.
    pull = math.sqrt(8 / work.heads.scale)
    favoured = torch.rand(len(work.keys) // BAND, work.heads.kv, device="cuda") < 0.1
    work.keys[..., 0], q[..., 0] = favoured.repeat_interleave(BAND, 0) * pull, pull
    yield row("A tenth of the keys draw it", *compare(work, q))


def real(model: str, text: Path, context: int) -> Iterator[Row]:
    import transformers

    from winnow.commands import models

    layers = []

    def record(module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
        heads = Heads(q.shape[1], k.shape[1], k.shape[3], v.shape[3])
        work = Workload([context], heads)
        work.keys[:context], work.values[:context] = (x[0].transpose(0, 1) for x in (k, v))
        scaled = q[0].transpose(0, 1) * (options["scaling"] / heads.scale)
        layers.append(compare(work, scaled.bfloat16().contiguous()))
        return transformers.AttentionInterface()["sdpa"](module, q, k, v, *rest, **options)

    tokenizer, network = models.load(model)
    ids = tokenizer(read_text(text), verbose=False).input_ids
    if len(ids) < context:
        raise typer.BadParameter(f"--context is {context}, and the text has {len(ids)} tokens")
    transformers.AttentionInterface.register("record", record)
    network.set_attn_implementation("record")
    with torch.inference_mode():
        network(torch.tensor([ids[:context]], device="cuda"), use_cache=False, logits_to_keep=1)
    yield row(f"{text.name}, a layer", *map(statistics.fmean, zip(*layers, strict=True)))


def main(
    model: Annotated[str | None, typer.Option(help="Also time this model's q, k and v.")] = None,
    text: Annotated[list[Path] | None, typer.Option(exists=True, help="For the model.")] = None,
    context: Annotated[int, typer.Option(min=8 * K, help="A multiple of 128.")] = 32 * K,
    output: report.Output = Path("benchmarks"),
) -> None:
    """Time exact and sparse prefill against cuDNN."""
    if bool(model) != bool(text):
        raise typer.BadParameter("--model and --text must be given together")
    if context % BAND:
        raise typer.BadParameter(f"--context is {context}, and must be a multiple of {BAND}")

    def of_model() -> Iterator[Row]:
        """Sparse prefill of a real model's q, k and v"""
        for path in text or []:
            yield from real(model or "", path, context)

    report.choose(None, [])
    cases = {"exact": exact, "made_up": made_up} | ({"real": of_model} if model else {})
    report.run(cases, output / "prefill", unit="ms")


if __name__ == "__main__":
    typer.run(main)
