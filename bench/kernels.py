"""Times Winnow's kernels and their peers in one run. docs/performance.md describes the method."""

import json
from pathlib import Path
from typing import Annotated

import torch
import typer

import peers
import report
from cases import CASES


def main(
    only: Annotated[
        list[str] | None, typer.Option(help=f"One of {', '.join(CASES)}. May be repeated.")
    ] = None,
    output: Annotated[
        Path, typer.Option(file_okay=False, help="A folder for kernels.md, .json and .png.")
    ] = Path("benchmarks"),
) -> None:
    """Time Winnow's kernels against FlashInfer, cuDNN and PyTorch. It needs 64 GB on the GPU."""
    if unknown := [name for name in only or [] if name not in CASES]:
        raise typer.BadParameter(f"--only is {unknown[0]!r}, and must be one of {', '.join(CASES)}")
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU. `./dev demo` times the CPU back end.")
    output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    card, bandwidth = torch.cuda.get_device_name(), peers.read_bandwidth()
    version = peers.flashinfer.__version__ if peers.flashinfer else "missing"
    about = (
        f"{card}, reading {bandwidth / 1e12:.2f} TB/s. PyTorch {torch.__version__}, "
        f"cuDNN {torch.backends.cudnn.version()}, FlashInfer {version}. Times are in µs."
    )
    print(about)

    sections, results = [about], {}
    for name in only or CASES:
        results[name] = list(CASES[name](bandwidth))
        sections.append(f"## {CASES[name].__doc__}\n\n{report.tables(results[name])}")
        print(f"\n{sections[-1]}", flush=True)
    (output / "kernels.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    (output / "kernels.json").write_text(json.dumps({"about": about} | results, indent=2) + "\n")
    if "decode" in results:
        report.plot(results["decode"], card).savefig(output / "kernels.png")


if __name__ == "__main__":
    typer.run(main)
