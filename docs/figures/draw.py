"""Draws the README's figure from the manual's tables, and the picture of a step.

Run it after changing those tables: `.venv/bin/python docs/figures/draw.py`.
"""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

HERE = Path(__file__).parent
GREY, RED, BLUE = "#9aa0a6", "#d6453d", "#3b6fb6"


def table_under(page: str, heading: str) -> list[dict[str, str]]:
    section = (HERE.parent / page).read_text().split(f"## {heading}\n")[1]
    lines = section[section.index("\n|") + 1 :].split("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def draw_speed(axes: Axes) -> None:
    rows = table_under("performance.md", "A whole model")
    batches = np.array([int(row["batch × context"].split()[0]) for row in rows])
    dense = np.array([min(float(row["FlashInfer"]), float(row["cuDNN"])) for row in rows])
    ours = np.array([float(row["Winnow"]) for row in rows])
    places = np.arange(len(rows))
    axes.bar(places - 0.2, 1000 * batches / dense, 0.4, color=GREY, label="Fastest dense")
    bars = axes.bar(places + 0.2, 1000 * batches / ours, 0.4, color=RED, label="Winnow")
    axes.bar_label(bars, [row["speed-up"] for row in rows], padding=2)
    axes.set_xticks(places, [row["batch × context"] for row in rows])
    axes.set(xlabel="batch × context", ylabel="tokens per second")
    axes.set_title("Speed: Llama 3.1 8B's shape on an H200")
    axes.legend(frameon=False)


def draw_quality(axes: Axes) -> None:
    models = {"SmolLM2 135M\nat 8K": "SmolLM2 at 8K", "Granite 350M\nat 32K": "Granite at 32K"}
    for place, heading in enumerate(models.values()):
        rows = {
            (row["selection"], row["budget"]): row for row in table_under("quality.md", heading)
        }
        for shift, key, colour in [(-0.2, ("dense", ""), GREY), (0.2, ("sampled", "2,048"), RED)]:
            perplexity = rows[key]["perplexity"].split()[0]
            bar = axes.bar(place + shift, float(perplexity), 0.4, color=colour)
            axes.bar_label(bar, [perplexity], padding=2, fontsize=9)
    axes.set_xticks(range(len(models)), list(models))
    axes.set(ylabel="perplexity (lower is better)", title="Quality")


def headline() -> Figure:
    figure = Figure(figsize=(10, 3.9), layout="constrained")
    speed, quality = figure.subplots(1, 2, width_ratios=[7, 3])
    draw_speed(speed)
    draw_quality(quality)
    for axes in (speed, quality):
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(y=0.1)
    figure.suptitle("Both at the default budget of 2,048 tokens", fontsize=10)
    return figure


def step() -> Figure:
    """Made-up numbers, which follow the method in its simplest form."""
    random, keys, budget = np.random.default_rng(3), np.arange(64), 12
    true = np.exp(random.normal(0, 0.6, len(keys)))
    true[[9, 31, 46]] = 16, 9, 13
    estimated = true * np.exp(random.normal(0, 0.2, len(keys)))
    priorities = estimated / random.uniform(size=len(keys))
    bar = np.sort(priorities)[-budget - 1]
    drawn = priorities > bar

    figure = Figure(figsize=(9, 5.2), layout="constrained")
    sketch, draw, attend = figure.subplots(3, sharex=True, sharey=True)
    sketch.bar(keys, estimated, color=BLUE)
    draw.bar(keys, estimated, color=[RED if one else "#d5d8dc" for one in drawn])
    attend.bar(keys, drawn * true / np.minimum(1, estimated / bar), color="#f0b5b1")
    attend.bar(keys, drawn * true, color=RED)
    titles = {
        sketch: "1. Sketch: estimate the attention on every key, from one bit per channel",
        draw: "2. Draw: the heavy keys, and a random sample of the light ones",
        attend: "3. Attend: read only those, and weight up the light ones to stand for the rest",
    }
    for axes, title in titles.items():
        axes.set_title(title, loc="left")
        axes.set(xticks=[], yticks=[], ylabel="attention")
        axes.spines[["top", "right"]].set_visible(False)
    attend.set_xlabel("keys, in the order of their tokens")
    return figure


if __name__ == "__main__":
    matplotlib.use("agg")
    headline().savefig(HERE / "headline.png", dpi=110)
    step().savefig(HERE / "step.png", dpi=110)
