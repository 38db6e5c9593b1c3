"""Sparse and dense attention over paged keys and values, in this process, on a GPU or the CPU.

The caller owns all state: the memory, the page numbers and the stream. Every call can be captured
in a CUDA graph, and traced by `torch.compile`. docs/library.md is the manual.
"""

from winnow.paged.calls import append, attend, step
from winnow.paged.pages import Pages, allocate, channel_scales, copy, sketch_bytes
from winnow.paged.planning import Plan, plan
from winnow.paged.remote import RemotePages

__all__ = [
    "Pages",
    "Plan",
    "RemotePages",
    "allocate",
    "append",
    "attend",
    "channel_scales",
    "copy",
    "plan",
    "sketch_bytes",
    "step",
]
