"""What a layer calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from winnow import _kernels
from winnow._arrays import integer, real
from winnow.errors import InvalidArgumentError
from winnow.paged._tensors import check_type, tensor
from winnow.paged.pages import PAGE_TENSORS, Pages, pages_schema
from winnow.paged.planning import PLAN_SCHEMA, Plan

_run: Callable[..., None] = _kernels.attend


def step(
    plan: Plan, pages: Pages, q: Tensor, k: Tensor, v: Tensor | None = None, **options: Any
) -> Any:
    """Appends k and v, and then attends with q. The options and results are those of `attend`."""
    return _attend(plan, pages, q, tensor(k, "k"), v, **options)


def append(plan: Plan, pages: Pages, k: Tensor, v: Tensor | None = None) -> None:
    """Stores the new tokens, and sketches the groups of keys that they complete.

    Args:
        k: [tokens, kv_heads, head_dim].
        v: [tokens, kv_heads, value_dim], or None for MLA.
    """
    _check(plan, pages)
    if torch.compiler.is_compiling():
        torch.ops.winnow.paged_append(*pages._flatten(), *plan._flatten(), k, v)
    else:
        _kernels.append(plan._native(), pages._native, k, v)


def attend(plan: Plan, pages: Pages, q: Tensor, **options: Any) -> Any:
    """Attends over what the pages hold, with the queries of each sequence's last tokens.

    Args:
        q: [tokens, q_heads, head_dim].
        layer: The layer's number in the model, on which the draw depends.
        scale: A logit is scale * q.k. The default is 1 / sqrt(head_dim), and MLA has none.
        soft_cap: Each logit becomes soft_cap * tanh(logit / soft_cap).
        sink_logits: [q_heads]: one more logit in each head's softmax, whose value is zero.
        out: Where the output goes.
        return_lse: Also return float32 [tokens, q_heads], the log of each softmax's denominator.
            With sampling it is an estimate of the whole context's.
        return_blocks: Also return int32 [tokens, kv_heads, n], the blocks that were read,
            ascending and padded with -1. It needs a plan whose method is "blocks".
        return_tokens: Likewise the tokens, and then their float32 weights, for the method "sample".
            Both this and `return_blocks` break the graph of `torch.compile`.

    Returns:
        The output, [tokens, q_heads, value_dim], or a tuple of it and what else was asked for. It
        is zero for padding, and carries no gradient.
    """
    return _attend(plan, pages, q, None, None, **options)


def _check(plan: Plan, pages: Pages) -> None:
    check_type(plan, "plan", Plan)
    plan._check(pages)


def _attend(
    plan: Plan,
    pages: Pages,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    *,
    layer: int = 0,
    scale: float | None = None,
    soft_cap: float | None = None,
    sink_logits: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    return_blocks: bool = False,
    return_tokens: bool = False,
) -> Any:
    _check(plan, pages)
    tokens, heads, _ = tensor(q, "q", 3).shape
    if out is None:
        out = q.new_empty(tokens, heads, pages.value_dim)
    lse = q.new_empty(tokens, heads, dtype=torch.float32) if return_lse else None
    if sink_logits is not None:
        sink_logits = tensor(sink_logits, "sink_logits").detach().float().contiguous()
    numbers = integer(layer, "layer"), real(scale, "scale"), real(soft_cap, "soft_cap")
    arguments = q, k, v, out, *numbers, sink_logits, lse

    if return_blocks and return_tokens:
        raise InvalidArgumentError("return_blocks cannot be combined with return_tokens")
    if return_blocks or return_tokens:
        lists = _run_for_lists(plan, pages, tokens, arguments, bool(return_tokens))
        return (out, *lists) if lse is None else (out, lse, *lists)
    if torch.compiler.is_compiling():
        torch.ops.winnow.paged_attend(*pages._flatten(), *plan._flatten(), *arguments)
    else:
        _run(plan._native(), pages._native, *arguments, None, None, None)
    return out if lse is None else (out, lse)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_for_lists(
    plan: Plan, pages: Pages, tokens: int, arguments: Any, of_tokens: bool
) -> tuple[Tensor, ...]:
    shape = tokens, pages.kv_heads, plan._native().list_width(of_tokens)
    entries = torch.empty(shape, dtype=torch.int32, device=plan._memory.device)
    if not of_tokens:
        _run(plan._native(), pages._native, *arguments, entries, None, None)
        return (entries,)
    weights = torch.empty(shape, dtype=torch.float32, device=plan._memory.device)
    _run(plan._native(), pages._native, *arguments, None, entries, weights)
    order = entries.masked_fill(entries < 0, torch.iinfo(torch.int32).max).argsort(2)
    return entries.gather(2, order), weights.gather(2, order)


_COMMON_SCHEMA = f"{pages_schema(True)}, Tensor memory, {PLAN_SCHEMA}"


@torch.library.custom_op(
    "winnow::paged_append",
    mutates_args=PAGE_TENSORS,
    schema=f"({_COMMON_SCHEMA}, Tensor k, Tensor? v) -> ()",
)
def _append_operator(*arguments: Any) -> None:
    rest = list(arguments)
    pages = Pages._take(rest)
    _kernels.append(Plan._take(pages, rest)._native(), pages._native, *rest)


@torch.library.custom_op(
    "winnow::paged_attend",
    mutates_args=(*PAGE_TENSORS, "out", "lse"),
    schema=f"({_COMMON_SCHEMA}, Tensor q, Tensor? k, Tensor? v, Tensor(o!) out, SymInt layer, "
    "float? scale, float? soft_cap, Tensor? sink_logits, Tensor(l!)? lse) -> ()",
)
def _attend_operator(*arguments: Any) -> None:
    rest = list(arguments)
    pages = Pages._take(rest)
    _run(Plan._take(pages, rest)._native(), pages._native, *rest, None, None, None)
