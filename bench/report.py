"""The benchmark's results as tables and a plot."""

from matplotlib.figure import Figure
from tabulate import tabulate

from cases import Row
from steps import STAGES

_FORMATS = {"speed-up": "{:.2f}×", "ratio": "{:.2f}×", "of bandwidth": "{:.0%}"}


def _cell(column: str, value: object) -> str:
    if value is None:
        return "missing"
    if not isinstance(value, float):
        return str(value)
    return _FORMATS[column].format(value) if column in _FORMATS else f"{value * 1e6:,.1f}"


def _table(header: list[str], lines: list[list[str]]) -> str:
    alignment = ["left"] + ["right"] * (len(header) - 1)
    return tabulate(lines, header, "pipe", colalign=alignment, disable_numparse=True)


def tables(rows: list[Row]) -> str:
    """Times are in microseconds. Stages get a table of their own."""
    label, *columns = (column for column in rows[0] if column != "stages")
    lines = [[_cell(column, row[column]) for column in (label, *columns)] for row in rows]
    text = _table([label, *columns], lines)
    if "stages" not in rows[0]:
        return text
    stages = [stage for stage in STAGES.values() if any(stage in row["stages"] for row in rows)]
    split = [
        [str(row[label]), *(_cell(s, row["stages"].get(s, "")) for s in stages)] for row in rows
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
