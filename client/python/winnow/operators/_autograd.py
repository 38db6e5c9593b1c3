"""Puts a result from the server into PyTorch's graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable


class Attach(torch.autograd.Function):
    """The arguments are those of `Call.result`, and then the operator's values."""

    @staticmethod
    def forward(
        ctx: Any,
        result: Callable[[], torch.Tensor],
        backward: Callable[..., Sequence[Any]],
        with_result: bool,
        *values: object,
    ) -> torch.Tensor:
        ctx.run = backward
        ctx.count = len(values)
        tensors = [x if isinstance(x, torch.Tensor) else None for x in values]
        # Saving them makes PyTorch notice if they are changed in place before the backward pass.
        ctx.save_for_backward(*tensors, *([result()] if with_result else []))
        return result()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors
        values, result = saved[: ctx.count], saved[ctx.count :]
        triples = zip(ctx.run(grad, *result), values, ctx.needs_input_grad[3:], strict=True)
        return None, None, None, *(one.to(x) if wanted else None for one, x, wanted in triples)
