"""Checks and conversions of tensors that `torch.compile` can trace."""

from typing import Any

import torch
from torch import Tensor

from winnow.errors import InvalidArgumentError


def check_type(value: object, name: str, kind: type) -> None:
    if not isinstance(value, kind):
        raise InvalidArgumentError(
            f"{name} is a {type(value).__name__}, and must be a {kind.__name__}"
        )


def tensor(value: object, name: str, rank: int | None = None) -> Tensor:
    if not isinstance(value, Tensor):
        raise InvalidArgumentError(
            f"{name} is a {type(value).__name__}, and must be a torch.Tensor"
        )
    if rank is not None and value.dim() != rank:
        raise InvalidArgumentError(
            f"{name} has shape {list(value.shape)}, and must have {rank} dimensions"
        )
    return value


def indices(value: Any, name: str, rank: int, device: torch.device) -> Tensor:
    """Integers of any width, as row-major int32. One that does not fit becomes -1."""
    given = value if isinstance(value, Tensor) else torch.as_tensor(value, device=device)
    if tensor(given, name, rank).dtype is torch.int32:
        return given.contiguous()
    if given.numel() > 0 and (
        given.is_floating_point() or given.is_complex() or given.dtype is torch.bool
    ):
        raise InvalidArgumentError(f"{name} has dtype {given.dtype}, and must hold integers")
    narrow = given.int()
    return torch.where(narrow == given.long(), narrow, -1).contiguous()
