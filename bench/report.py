"""Runs a benchmark's cases, and gives their results as tables, JSON and a plot."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from matplotlib.figure import Figure
from tabulate import tabulate

import peers

Row = dict[str, Any]
Only = Annotated[list[str] | None, typer.Option(help="One of the cases. May be repeated.")]
Output = Annotated[Path, typer.Option(file_okay=False, help="A folder for the results.")]

# By a word in the names of their kernels.
STAGES = {
    "Begin": "begin",
    "ScoreSpans": "score",
    "MeasureKernel": "score",
    "SelectKernel": "select",
    "WeighKernel": "weigh",
    "FixedMass": "draw",
    "Draw": "draw",
    "SetWeights": "set weights",
    "SampledStep": "draw and attend",
    "Attention<": "attend",
    "SketchKernel": "sketch",
    "Finish": "merge",
    "MergeStripes": "merge",
}
_TIMES = {"µs": "{:,.1f}", "ms": "{:,.2f}"}
_PER_SECOND = {"µs": 1e6, "ms": 1e3}
_FORMATS = {
    "speed-up": "{:.2f}×",
    "ratio": "{:.2f}×",
    "of bandwidth": "{:.0%}",
    "tokens/s": "{:,.0f}",
    "GB/s": "{:.1f}",
}


def choose(only: list[str] | None, names: list[str]) -> list[str]:
    if unknown := [name for name in only or [] if name not in names]:
        raise typer.BadParameter(f"--only is {unknown[0]!r}, and must be one of {', '.join(names)}")
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU. `./dev demo` times the CPU back end.")
    return only or names


def run(
    cases: dict[str, Callable[[], Iterator[Row]]], stem: Path, unit: str = "µs"
) -> dict[str, list[Row]]:
    """Prints each table as it is measured, and writes them all to stem.md and stem.json."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    version = peers.flashinfer.__version__ if peers.flashinfer else "missing"
    about = (
        f"{torch.cuda.get_device_name()}, reading {peers.read_bandwidth() / 1e12:.2f} TB/s. "
        f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}, "
        f"FlashInfer {version}. Times are in {unit}, and two events cost "
        f"{peers.timing_overhead() * 1e6:.1f} µs."
    )
    print(about)
    sections, results = [about], {}
    for name, case in cases.items():
        results[name] = list(case())
        title = getattr(case, "func", case).__doc__
        sections.append(f"## {title}\n\n{tables(results[name], unit)}")
        print(f"\n{sections[-1]}", flush=True)
    stem.with_suffix(".md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    stem.with_suffix(".json").write_text(json.dumps({"about": about} | results, indent=2) + "\n")
    return results


def _cell(column: str, value: object, unit: str) -> str:
    if value is None:
        return "missing"
    if not isinstance(value, float):
        return str(value)
    if column in _FORMATS:
        return _FORMATS[column].format(value)
    return _TIMES[unit].format(value * _PER_SECOND[unit])


def _table(header: list[str], lines: list[list[str]]) -> str:
    alignment = ["left"] + ["right"] * (len(header) - 1)
    return tabulate(lines, header, "pipe", colalign=alignment, disable_numparse=True)


def tables(rows: list[Row], unit: str) -> str:
    """Stages get a table of their own."""
    label, *columns = (column for column in rows[0] if column != "stages")
    lines = [[_cell(column, row[column], unit) for column in (label, *columns)] for row in rows]
    text = _table([label, *columns], lines)
    if "stages" not in rows[0]:
        return text
    stages = [s for s in dict.fromkeys(STAGES.values()) if any(s in row["stages"] for row in rows)]
    split = [
        [str(row[label]), *(_cell(s, row["stages"].get(s, ""), unit) for s in stages)]
        for row in rows
    ]
    return text + "\n\n" + _table([label, *stages], split)


def plot(decode: list[Row], card: str) -> Figure:
    figure = Figure(figsize=(9, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    names = [name for name in ("FlashInfer", "cuDNN", "Winnow", "byte floor") if decode[0][name]]
    width = 0.8 / len(names)
    colours = {"Winnow": "tab:red", "byte floor": "lightgrey", "cuDNN": "tab:green"}
    for number, name in enumerate(names):
        places = [i + (number + 0.5) * width - 0.4 for i in range(len(decode))]
        times = [row[name] * 1e6 for row in decode]
        bars = axes.bar(places, times, width, label=name, color=colours.get(name, "tab:blue"))
        if name == "Winnow":
            axes.bar_label(bars, [f"{row['speed-up']:.1f}×" for row in decode], padding=2)
    axes.set_xticks(range(len(decode)), [row["batch × context"] for row in decode])
    axes.set(yscale="log", xlabel="batch × context", ylabel="µs (lower is better)")
    axes.set_title(f"One layer's decode step on an {card}")
    axes.legend()
    return figure
