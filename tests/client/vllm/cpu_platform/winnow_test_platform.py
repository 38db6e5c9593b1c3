"""Where there is no GPU, lets vLLM's CUDA wheel run on the CPU. It is for tests only."""

import torch


def choose():
    return None if torch.cuda.is_available() else "winnow_test_cpu.WheelOnCpu"
