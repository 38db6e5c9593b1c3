"""The arguments of one call of a decoder."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from winnow.errors import InvalidArgumentError
from winnow.transformers.history import History
from winnow.transformers.interfaces import CACHE_ARGUMENT
from winnow.transformers.layout import unsupported
from winnow.transformers.masks import Mask, real_tokens


class Inputs:
    """They are checked for all that would make Winnow's logits differ from stock attention's.

    Attributes:
        options: All of them by name, with a cache.
        mask: bool [rows, cached and new columns] on the CPU, or None.
    """

    def __init__(
        self, forward: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        names = inspect.signature(forward).parameters if arguments else ()
        self.options = options = dict(zip(names, arguments, strict=False)) | options
        if options.get("use_cache") is False:
            raise unsupported("use_cache=False")
        caches = [options.pop(name, None) for name in ("cache", "past_key_values")]
        self.cache: Any = next((one for one in caches if one is not None), None)
        if self.cache is None:
            self.cache = DynamicCache()
        options |= {CACHE_ARGUMENT: self.cache, "use_cache": True}

        self.mask = real_tokens(options.get("attention_mask"))
        if isinstance(described := options.get("attention_mask"), Mask):
            options["attention_mask"] = described.real  # The decoder will describe it again.
        tokens = [x for x in map(options.get, ("inputs_embeds", "input_ids")) if x is not None]
        if not tokens:
            raise InvalidArgumentError("the call has neither input_ids nor inputs_embeds")
        self.rows, self.columns = tokens[0].shape[:2]

    def fork_rows(self, history: History) -> None:
        """If the batch has grown, as for beams."""
        if history.columns == 0 or self.rows == history.rows:
            return
        repeats, rest = divmod(self.rows, history.rows)
        if rest != 0:
            raise InvalidArgumentError(
                f"the batch has {self.rows} rows, "
                f"and must have a multiple of the cache's {history.rows}"
            )
        self.cache.reorder_cache(torch.arange(history.rows).repeat_interleave(repeats))

    def real_columns(self, history: History, prompt_columns: int) -> Tensor:
        """Which of the new tokens are no padding: bool [rows, columns]."""
        shape = (self.rows, history.columns + self.columns)
        mask = torch.ones(shape, dtype=torch.bool, device="cpu") if self.mask is None else self.mask
        if mask.shape != shape:
            raise InvalidArgumentError(
                f"attention_mask has shape {list(mask.shape)}, and must cover the cached tokens "
                f"and the new ones: {list(shape)}"
            )
        past, real = mask[:, : history.columns], mask[:, history.columns :]
        if history.columns > 0 and not torch.equal(past, history.real):
            raise InvalidArgumentError(
                "attention_mask must mark the cached tokens as it did when they were written"
            )

        # Padding attends to nothing here, so it cannot follow a row's tokens where logits count.
        counted = slice(history.columns + max(0, prompt_columns - 1), None)
        if not mask[:, counted].all() and (mask.cumsum(1).bool() & ~mask)[:, counted].any():
            raise unsupported("padding on the right: set the tokenizer's padding_side to 'left'")

        positions = self.options.get("position_ids")
        if self.columns > 1 and positions is not None and positions.shape[1:] == real.shape[1:]:
            restarts = (positions.cpu().diff() <= 0) & real[:, 1:] & real[:, :-1]
            if restarts.any():
                raise unsupported("packed sequences: position_ids must rise along each row")
        return real
