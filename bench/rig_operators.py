"""The operators' kernels on PyTorch's tensors and stream, through rig_operators.cc."""

import ctypes
import functools
from ctypes import c_int, c_int64, c_void_p
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

_DTYPES = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3}


class _Call(ctypes.Structure):
    _fields_ = (
        ("stream", c_void_p),
        ("dtype", c_int),
        ("operands", c_void_p * 3),
        ("result", c_void_p),
    )


class _Rows(ctypes.Structure):
    _fields_ = (
        ("rows", c_void_p),
        ("columns", c_void_p),
        ("entries", c_void_p),
        ("count", c_int64),
    )


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(__file__).parent.parent / "build/bench/libbench_rig.so"))


def _run(name: str, operands: list[Tensor], result: Tensor, *arguments: object) -> Tensor:
    pointers = (c_void_p * 3)(*(x.data_ptr() for x in operands))
    stream = torch.cuda.current_stream().cuda_stream
    call = _Call(stream, _DTYPES[result.dtype], pointers, result.data_ptr())
    getattr(library(), name)(ctypes.byref(call), *arguments)
    return result


class Pattern:
    """As in kernels/operators/pattern.h, and as the server lays it out."""

    def __init__(
        self,
        counts: Tensor,
        columns: Tensor,
        entries: Tensor | None = None,
        first_slots: Tensor | None = None,
    ) -> None:
        starts = counts.cumsum(0) - counts
        self._rows = torch.stack(
            [starts if first_slots is None else first_slots, starts, counts], 1
        )
        self._rows, self._columns = self._rows.int(), columns.flatten().int()
        self._entries = None if entries is None else entries.int()
        pointers = (None if x is None else x.data_ptr() for x in (self._columns, self._entries))
        self.pairs = int(counts.sum())
        self.pointer = ctypes.byref(_Rows(self._rows.data_ptr(), *pointers, len(counts)))

    @classmethod
    def of_pairs(cls, rows: Tensor, columns: Tensor, count: int, mapped: bool) -> Self:
        """From each entry's row and column. Unless `mapped`, entries are in order of row."""
        order = rows.flatten().argsort(stable=True)
        counts = rows.flatten().bincount(minlength=count)
        return cls(counts, columns.flatten()[order], order if mapped else None)


def top_k(scores: Tensor, offsets: Tensor, result_offsets: Tensor, k: int) -> Tensor:
    """The indices of each row's best, in order of index."""
    rows, length = scores.shape
    indices = offsets.new_empty(rows, k)
    scratch = offsets.new_empty(library().TopKScratchBytes(rows, length), dtype=torch.uint8)
    pointers = (c_void_p(x.data_ptr()) for x in (indices, scratch))
    operands = [scores, offsets, result_offsets]
    _run("RunTopK", operands, scores.new_empty(rows, k), *pointers, rows, length, k)
    return indices


def sddmm(pattern: Pattern, a: Tensor, b: Tensor, picks: int) -> Tensor:
    products = a.new_empty(*a.shape[:-1], picks)
    return _run("RunSddmm", [a, b], products, pattern.pointer, a.shape[-1], picks)


def spmm(pattern: Pattern, weights: Tensor, x: Tensor) -> Tensor:
    """For square patterns."""
    return _run("RunSpmm", [weights, x], torch.empty_like(x), pattern.pointer, x.shape[-1])


def attention(pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, tiled: bool) -> Tensor:
    y = torch.empty_like(q)
    return _run("RunAttention", [q, k, v], y, pattern.pointer, *q.shape[2:], pattern.pairs, tiled)


def softmax(operands: list[Tensor], causal: bool, log: bool) -> Tensor:
    """Of [x], or backward from [y, grad]."""
    batch, height, width = operands[0].shape
    name = "RunSoftmax" if len(operands) == 1 else "RunSoftmaxBackward"
    result = torch.empty_like(operands[0])
    return _run(name, operands, result, batch * height, height, width, causal, log)


def block_matmul(pattern: Pattern, x: Tensor, blocks: Tensor, outputs: int) -> Tensor:
    y = x.new_empty(len(x), outputs)
    return _run("RunBlockMatmul", [x, blocks], y, pattern.pointer, *x.shape, blocks.shape[1])
