"""One forward pass's work."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from winnow import _kernels
from winnow._arrays import integer
from winnow.errors import InvalidArgumentError
from winnow.paged._tensors import check_type, indices
from winnow.paged.pages import Pages, pages_schema
from winnow.selection import Prefill, Selection

PLAN_SCHEMA = (
    "SymInt sequences, SymInt most_pages, int q_heads, int? window, SymInt? max_query_tokens, "
    "bool has_prompts, int first_head, float? prefill, "
    "int? budget, float? ratio, int? sinks, int? recent, bool shared, bool dense, float? mass, "
    "str? method"
)
_SELECTION_FIELDS = tuple(field.name for field in dataclasses.fields(Selection))


class _Options(NamedTuple):
    """All that the host knows of a batch."""

    sequences: int
    most_pages: int
    q_heads: int
    window: int | None
    max_query_tokens: int | None
    has_prompts: bool
    first_head: int
    prefill: float | None  # Its mass.
    selection: Selection


class Plan:
    """What `plan` returns. It serves any `Pages` of the shape and device that it was made for."""

    def __init__(self, pages: Pages, memory: Tensor, options: _Options) -> None:
        self._pages, self._memory, self._options = pages, memory, options
        self._made: _kernels.Plan | None = None

    def _native(self) -> _kernels.Plan:
        """It is made on first use, since `torch.compile` cannot make one."""
        if self._made is None:
            options = self._options
            self._made = _kernels.create_plan(
                self._pages._native,
                self._memory,
                options.sequences,
                options.most_pages,
                integer(options.q_heads, "q_heads"),
                integer(options.window, "window"),
                integer(options.max_query_tokens, "max_query_tokens"),
                options.has_prompts,
                integer(options.first_head, "first_head"),
                options.prefill,
                options.selection._checked,
            )
        return self._made

    def _check(self, pages: Pages) -> None:
        check_type(pages, "pages", Pages)
        if pages._shape != self._pages._shape:
            raise InvalidArgumentError(
                f"pages has {pages._shape}, and the plan is for {self._pages._shape}"
            )

    def _flatten(self) -> tuple[Any, ...]:
        """As an operator's arguments: a tensor, and then those of PLAN_SCHEMA."""
        selection = [getattr(self._options.selection, name) for name in _SELECTION_FIELDS]
        return self._memory, *self._options[:-1], *selection

    @staticmethod
    def _take(pages: Pages, arguments: list[Any]) -> "Plan":
        """Removes what `_flatten` gave from the start of an operator's arguments."""
        memory, *sizes = (arguments.pop(0) for _ in _Options._fields)
        selection = Selection(*(arguments.pop(0) for _ in _SELECTION_FIELDS))
        return Plan(pages, memory, _Options._make([*sizes, selection]))


def plan(
    pages: Pages,
    table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    *,
    q_heads: int,
    selection: Selection | None = None,
    window: int | None = None,
    max_query_tokens: int | None = None,
    prompts: Tensor | None = None,
    prefill: Prefill | None = None,
    first_head: int = 0,
    out: Plan | None = None,
) -> Plan:
    """Plans a forward pass, for all its layers. The plan keeps nothing of the tensors.

    A sequence with a page number or a length that is out of range gets NaN, and writes nothing.

    Args:
        pages: Any one of the layers'.
        table: [sequences, most pages]: each sequence's page numbers. Those past its length or
            behind the window are never looked at.
        lengths: [sequences], counting the new tokens. A sequence of length 0 is padding.
        query_starts: [sequences + 1], rising from 0: where each sequence's new tokens begin in q,
            k and v. Tokens past the last are padding.
        selection: The default is a budget of 2,048 tokens.
        window: A query sees only this many tokens, its own included.
        max_query_tokens: No sequence has more new tokens. Knowing that saves a few microseconds
            in each call.
        prompts: [sequences], true for those whose new tokens are a prompt's, and get exact
            attention.
        prefill: Sparse attention for those instead, where they are long enough to gain.
        first_head: The number of this rank's first KV head in the whole model, on which the
            draw depends.
        out: An earlier plan with the same shapes and options, which is refilled and returned. A
            CUDA graph that was captured with it then sees the new batch.
    """
    check_type(pages, "pages", Pages)
    if not isinstance(selection, Selection | None):
        raise InvalidArgumentError(f"selection is {selection!r}, and must be a winnow.Selection")
    if not isinstance(prefill, Prefill | None):
        raise InvalidArgumentError(f"prefill is {prefill!r}, and must be a winnow.Prefill")
    device = pages._device_for(table)
    table = indices(table, "table", 2, device)
    if prompts is not None:
        flags = prompts if isinstance(prompts, Tensor) else torch.as_tensor(prompts, device=device)
        prompts = flags.bool().to(torch.uint8).contiguous()
    batch = (
        table,
        indices(lengths, "lengths", 1, device),
        indices(query_starts, "query_starts", 1, device),
        prompts,
    )
    sequences, most_pages = table.shape
    options = _Options(
        sequences,
        most_pages,
        q_heads,
        window,
        max_query_tokens,
        prompts is not None,
        first_head,
        None if prefill is None else prefill._checked,
        Selection() if selection is None else selection,
    )

    if out is None:
        sequence_bytes = _kernels.PLAN_SEQUENCE_BYTES + 4 * most_pages
        size = _kernels.PLAN_FIXED_BYTES + sequences * sequence_bytes
        out = Plan(pages, torch.empty(size, dtype=torch.uint8, device=device), options)
    else:
        out._check(pages)
        for name, given, earlier in zip(_Options._fields, options, out._options, strict=True):
            if given != earlier:
                raise InvalidArgumentError(f"{name} is {given}, and must be out's, {earlier}")

    if torch.compiler.is_compiling():
        torch.ops.winnow.paged_plan(*pages._flatten(), *out._flatten(), *batch)
    else:
        _kernels.fill_plan(out._native(), *batch)
    return out


@torch.library.custom_op(
    "winnow::paged_plan",
    mutates_args=("memory",),
    schema=f"({pages_schema(False)}, Tensor(m!) memory, {PLAN_SCHEMA}, "
    "Tensor table, Tensor lengths, Tensor query_starts, Tensor? prompts) -> ()",
)
def _plan_operator(*arguments: Any) -> None:
    rest = list(arguments)
    _kernels.fill_plan(Plan._take(Pages._take(rest), rest)._native(), *rest)
