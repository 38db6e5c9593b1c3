"""One call of a model: sends each token's attention where it belongs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from winnow.errors import InvalidArgumentError
from winnow.results import Result
from winnow.selection import DENSE
from winnow.transformers.history import History
from winnow.transformers.prompt import attend_locally


class Tokens(NamedTuple):
    """Some of a call's tokens: bool [rows, columns], and how many each row has."""

    where: torch.Tensor
    lengths: list[int]

    @staticmethod
    def of(where: torch.Tensor, device: torch.device) -> "Tokens":
        return Tokens(where.to(device), where.sum(1).tolist())


class ModelCall(ABC):
    """Lasts from the model's first layer to its last.

    Attributes:
        history: That of the model's cache.
        awaited: The layer whose keys went to the cache, until its attention is asked for.
    """

    def __init__(self, history: History) -> None:
        self.history = history
        self.awaited: int | None = None

    @abstractmethod
    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        **options: Any,
    ) -> torch.Tensor:
        """q, k, v and the result are [rows, columns, heads, dim]. `options` are `Cache.step`'s."""


class Forward(ModelCall):
    """A call that adds to its history."""

    def __init__(
        self, history: History, logits_to_keep: object, step: Callable[..., Result]
    ) -> None:
        super().__init__(history)
        self._kept = max(1, logits_to_keep) if isinstance(logits_to_keep, int) else 1
        self._step = step
        self._real: torch.Tensor | None = None

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        **options: Any,
    ) -> torch.Tensor:
        if self._real is None:
            self._begin(q, mask)
        window, number = self.history.layout.places[layer]
        part = self.history.part(window, k, v)
        output = q.new_zeros(*q.shape[:3], v.shape[3])

        where, lengths = self._first_prompts
        if any(lengths):
            part.cache.append(part.sequences, number, k[where], v[where], lengths=lengths)
            for row, real in enumerate(where):
                alone = (x[row, real] for x in (q, k, v))
                output[row, real] = attend_locally(*alone, window=window, **options)

        where, lengths = self._later_prompts
        if any(lengths):
            qkv = (x[where] for x in (q, k, v))
            output[where] = part.cache.step(
                part.sequences, number, *qkv, lengths=lengths, selection=DENSE, **options
            ).output

        where, lengths = self._generated
        if any(lengths):
            qkv = (x[where] for x in (q, k, v))
            output[where] = self._step(
                part.cache, part.sequences, number, *qkv, lengths=lengths, **options
            ).output
        return output

    def commit(self) -> None:
        if self._real is not None:
            self.history.commit(self._real)

    def _begin(self, q: torch.Tensor, mask: torch.Tensor | None) -> None:
        history, (rows, columns) = self.history, q.shape[:2]
        history.begin(rows)
        shape = (rows, history.columns + columns)
        mask = torch.ones(shape, dtype=torch.bool) if mask is None else mask.cpu()
        if mask.shape != shape:
            raise InvalidArgumentError(
                f"attention_mask has shape {list(mask.shape)}, and must cover the cached tokens "
                f"and the new ones: {list(shape)}"
            )
        past, self._real = mask.split([history.columns, columns], dim=1)
        if not torch.equal(past, history.real):
            raise InvalidArgumentError(
                "attention_mask must mark the cached tokens as it did when they were written"
            )

        # `generate` wants the logits of every token that it made, and of a prompt's last. So the
        # tokens after the first that is wanted are drafts, and if all are wanted none is a prompt.
        prompt_columns = 0 if self._kept >= columns else columns - self._kept + 1
        prompt = self._real & (torch.arange(columns) < prompt_columns)
        started = past.any(dim=1, keepdim=True)
        self._first_prompts = Tokens.of(prompt & ~started, q.device)
        self._later_prompts = Tokens.of(prompt & started, q.device)
        self._generated = Tokens.of(self._real & ~prompt, q.device)
