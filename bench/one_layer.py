"""Times Winnow's kernels and their peers in one run. docs/performance.md describes the method."""

from pathlib import Path

import torch
import typer

import report
from cases import CASES


def main(only: report.Only = None, output: report.Output = Path("benchmarks")) -> None:
    """Time Winnow's kernels against FlashInfer, cuDNN and PyTorch. It needs 64 GB on the GPU."""
    names = report.choose(only, list(CASES))
    results = report.run({name: CASES[name] for name in names}, output / "kernels")
    if "decode" in results:
        report.plot(results["decode"], torch.cuda.get_device_name()).savefig(output / "kernels.png")


if __name__ == "__main__":
    typer.run(main)
