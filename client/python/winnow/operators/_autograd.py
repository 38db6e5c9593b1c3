"""Puts a result from the server into PyTorch's graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable


class Attach(torch.autograd.Function):
    """Its arguments are those of `Call.result`, and then all the operands."""

    @staticmethod
    def forward(
        ctx: Any,
        result: Callable[[], torch.Tensor],
        backward: Callable[..., Sequence[Any]],
        with_result: bool,
        *operands: object,
    ) -> torch.Tensor:
        operands += (result(),) if with_result else ()
        ctx.run = backward
        # PyTorch frees what is saved, recomputes it under checkpointing, and notices changes to it.
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in operands))
        ctx.others = [None if isinstance(x, torch.Tensor) else x for x in operands]
        return result()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        operands = [other if tensor is None else tensor for tensor, other in pairs]
        with torch.autocast(grad.device.type, enabled=False):
            gradients = ctx.run(grad, *operands)
        wanted = enumerate(ctx.needs_input_grad[3:])
        return (
            None,
            None,
            None,
            *(gradients[i].to(operands[i]) if one else None for i, one in wanted),
        )
