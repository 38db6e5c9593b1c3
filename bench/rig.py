"""Winnow's kernels on PyTorch's tensors, through rig.cc.

It cannot share a process with `winnow`, since both register the protocol's messages with protobuf.
"""

import ctypes
import functools
import itertools
import math
from ctypes import c_bool, c_double, c_float, c_int, c_void_p
from pathlib import Path

import torch

from peers import timing_overhead
from workload import BLOCK, BUDGET, Workload

SPAN = 1024
BLOCKS = BUDGET // BLOCK
_REPRESENTATIONS = {"sketch": 1, "mean": 2, "min_max": 3}
_TOKENS_PER_APPEND = 2**17


class _Item(ctypes.Structure):
    _fields_ = (
        ("k", c_void_p),
        ("v", c_void_p),
        ("first_span", c_int),
        ("begin", c_int),
        ("end", c_int),
    )


class _Attention(ctypes.Structure):
    _fields_ = (
        ("q", c_void_p),
        ("output", c_void_p),
        ("blocks", c_void_p),
        ("q_heads", c_int),
        ("scale", c_float),
        ("mass", c_float),
        ("dense", c_bool),
    )


@functools.cache
def library() -> ctypes.CDLL:
    rig = ctypes.CDLL(str(Path(__file__).parent.parent / "build/bench/libbench_rig.so"))
    rig.CreateLayer.restype = c_void_p
    rig.RunLayer.restype = c_double
    return rig


class Layer:
    """A workload's sequences in shuffled pages. Every method returns seconds, from a cold cache."""

    def __init__(
        self, work: Workload, representation: str = "sketch", block: int = BLOCK, fp8: bool = False
    ) -> None:
        self._work = work
        self._spans = [0, *itertools.accumulate(math.ceil(len(k) / SPAN) for k in work.k)]
        heads = work.heads
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        geometry = (_REPRESENTATIONS[representation], fp8, heads.kv, heads.dim, heads.value_dim)
        self._handle = c_void_p(library().CreateLayer(*geometry, block, self._spans[-1]))
        for i, k in enumerate(work.k):
            for begin in range(0, len(k), _TOKENS_PER_APPEND):
                self._run({i: (begin, min(begin + _TOKENS_PER_APPEND, len(k)))}, append=True)

    def __del__(self) -> None:
        library().DeleteLayer(self._handle)

    def represent(self) -> float:
        """Builds all representations again."""
        return self._run({i: (0, n) for i, n in enumerate(self._work.contexts)}, append=False)

    def step(self, ends: list[int], q: torch.Tensor, dense: bool, mass: float = 0) -> float:
        """Appends and attends the last tokens before `ends`. q is [batch, tokens, heads, dim].

        It leaves `output`, and `blocks`, of which a token that reads everything gets only -1.
        """
        heads = self._work.heads
        self.output = q.new_full((*q.shape[:3], heads.value_dim), math.nan)
        self.blocks = q.new_full((*q.shape[:2], heads.kv, BLOCKS), -1, dtype=torch.int32)
        torch.cuda.synchronize()
        pointers = (x.data_ptr() for x in (q, self.output, self.blocks))
        attention = _Attention(*pointers, heads.q, heads.scale, mass, dense)
        ranges = {i: (end - q.shape[1], end) for i, end in enumerate(ends)}
        return self._run(ranges, append=True, attention=ctypes.byref(attention))

    def _run(
        self, ranges: dict[int, tuple[int, int]], append: bool, attention: object = None
    ) -> float:
        k, v = self._work.k, self._work.v
        items = [
            _Item(k[i].data_ptr(), v[i].data_ptr(), self._spans[i], *tokens)
            for i, tokens in ranges.items()
        ]
        array = (_Item * len(items))(*items)
        seconds = float(library().RunLayer(self._handle, array, len(items), append, attention))
        # The back end reads the device's clock. Peers pay for two events, so Winnow does too.
        return seconds + timing_overhead()
