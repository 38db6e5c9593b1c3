"""An evaluation's results as tables, JSON and a plot."""

import dataclasses
import json
import math
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from winnow.commands.evaluation.probe import Setting
from winnow.commands.evaluation.tasks import RETRIEVALS
from winnow.commands.evaluation.trials import DRAFTS, Samples
from winnow.commands.shared import table

Row = dict[str, Any]

_LABELS = {"mean": "mean (ESA)", "min_max": "min_max (Quest)", "recent": "sinks + recent"}


def summarize(setting: Setting, samples: Samples) -> Row:
    """Means over the texts and the codes, or None where there were none."""

    def mean(values: Iterable[float]) -> float | None:
        return fmean(listed) if (listed := list(values)) else None

    each = dataclasses.asdict(samples)
    means = {name: mean(x.values() if isinstance(x, dict) else x) for name, x in each.items()}
    perplexity = math.exp(fmean(samples.log_perplexity.values()))
    return dataclasses.asdict(setting) | {"perplexity": perplexity} | means | {"samples": each}


def write(folder: Path, about: dict[str, Any], rows: list[Row]) -> str:
    """Writes quality.md, quality.json and quality.png, and returns the tables."""
    tables = _quality_table, _mass_table, _generation_table, _drafts_table
    text = "\n\n".join(filter(None, (make(rows) for make in tables)))
    (folder / "quality.md").write_text(text + "\n", encoding="utf-8")
    (folder / "quality.json").write_text(json.dumps(about | {"results": rows}, indent=2) + "\n")
    _plot(rows, f"{about['model']}, {about['context']:,} tokens").savefig(folder / "quality.png")
    return text


def _label(row: Row) -> str:
    name = _LABELS.get(row["selector"], str(row["selector"]))
    if row["selector"] == "sketch":
        name = "sampled" if row["method"] == "sample" else "blocks"
    return name + (f", mass={row['mass']:g}" if row["mass"] else "") + ", FP8" * bool(row["fp8"])


def lead_cells(row: Row) -> list[str]:
    return [_label(row), f"{row['budget']:,}" if row["budget"] else "", f"{row['read']:.1%}"]


def _quality_table(rows: list[Row]) -> str:
    lines = [["selection", "budget", "bytes read", "perplexity", "KL", "top-1"]]
    retrievals = [name for name in RETRIEVALS if rows[0]["samples"][f"{name}_found"]]
    lines[0] += [f"{name} NLL (exact)" for name in retrievals]
    for row in rows:
        rise = row["perplexity"] / rows[0]["perplexity"] - 1
        line = [*lead_cells(row), f"{row['perplexity']:.3f} ({rise:+.1%})", f"{row['kl']:.4f}"]
        line.append(f"{row['agreement']:.1%}")
        for name in retrievals:
            found = row["samples"][f"{name}_found"]
            line.append(f"{row[f'{name}_nll']:.2f} ({sum(found)} of {len(found)})")
        lines.append(line)
    return table(lines)


def _mass_table(rows: list[Row]) -> str:
    names = ["kept_mass", "estimated_mass", "mass_error"]
    lines = [[*lead_cells(r), *(f"{r[n]:.3f}" for n in names)] for r in rows if r["kept_mass"]]
    header = ["selection", "budget", "bytes read", "mass kept", "estimated", "mean error"]
    return table([header, *lines]) if lines else ""


def _generation_table(rows: list[Row]) -> str:
    generated = [row for row in rows if row["drift"] is not None]
    lines = [
        [*lead_cells(row), f"{row['drift']:.4f}", f"{row['repeats']:.1%}"] for row in generated
    ]
    header = ["selection", "budget", "bytes read", "KL along its own text", "repeated 4-grams"]
    return table([header, *lines]) if lines else ""


def _drafts_table(rows: list[Row]) -> str:
    verified = [row for row in rows if row["accepted"] is not None]
    lines = [[*lead_cells(row), f"{row['accepted']:.1%}"] for row in verified]
    header = ["selection", "budget", "bytes read", f"drafts accepted, {DRAFTS} a round"]
    return table([header, *lines]) if lines else ""


def _plot(rows: list[Row], title: str) -> Figure:
    dense, *sparse = rows
    measures = {"kl": "KL from dense", "perplexity": "Perplexity"}
    measures |= {f"{name}_nll": f"{name.capitalize()} NLL" for name in RETRIEVALS}
    measures = {name: label for name, label in measures.items() if dense[name] is not None}
    figure = Figure(figsize=(3.6 * len(measures), 4.2), dpi=110, layout="constrained")
    figure.suptitle(f"{title} (lower is better)", parse_math=False)
    for axes, (name, label) in zip(
        figure.subplots(1, len(measures)), measures.items(), strict=True
    ):
        for line in dict.fromkeys(map(_label, sparse)):
            points = [(row["read"], row[name]) for row in sparse if _label(row) == line]
            axes.plot(*zip(*points, strict=True), marker="o", label=line)
        if name != "kl":
            axes.axhline(dense[name], color="black", linestyle="--", linewidth=1, label="dense")
        elif any(row["kl"] > 0 for row in sparse):
            axes.set_yscale("log", nonpositive="mask")
        axes.set(xscale="log", xlabel="Bytes read, as a share of dense", ylabel=label)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{100 * x:g}%"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6)
    return figure
