"""Switches a model's attention to Winnow, and back."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from winnow._arrays import Array, integer
from winnow.client import Client
from winnow.drafting import Pace
from winnow.errors import InvalidArgumentError
from winnow.selection import Prefill, Selection
from winnow.sequence import Sequence
from winnow.transformers import caches, documents, interfaces, verification
from winnow.transformers.forward import Forward
from winnow.transformers.history import History
from winnow.transformers.inputs import Inputs
from winnow.transformers.layout import KeysAndValues, Layout, unsupported
from winnow.transformers.masks import real_tokens
from winnow.transformers.store import Batch
from winnow.transformers.stores import Stores
from winnow.transformers.survey import survey
from winnow.transformers.wrapping import find_decoder, wrapping


def attach(
    model: torch.nn.Module,
    client: Client | None = None,
    selection: Selection | None = None,
    prefill: Prefill | None = None,
    *,
    verify: int | None = None,
    **cache_options: Any,
) -> "Attachment":
    """A context manager, inside which the model keeps its KV cache in Winnow.

    Prompts get exact attention, and generated tokens `selection`. Every cache is released on exit,
    or before that once nothing refers to it.

    Args:
        model: A causal language model, or a wrapper around one.
        client: From `winnow.connect`. With none, all runs in this process, on the model's device.
        selection: The default is `Selection()`.
        prefill: Sparse attention for long prompts too.
        verify: `generate` gives exactly the dense model's tokens. It drafts up to this many at a
            time with `selection`, and checks them in one exact pass.
        **cache_options: `Client.cache`'s `representation`, `block_size`, `rollback`, `fp8`,
            `host` or `hot_tokens`, and `channel_scales` for all the model's layers. If those are
            not given, the first call finds them, with one more pass of the model.
    """
    return Attachment(model, client, selection, prefill, verify=verify, **cache_options)


class Attachment:
    """What `attach` returns.

    Attributes:
        selection: For generated tokens. It may be changed between calls of the model.
        prefill: For prompts, or None. Likewise.
        verify: The most drafts in a round, or None. Likewise.
        bytes_read: What the attention of all generated tokens has read. With `verify`, of drafts.
        dense_bytes: What dense attention would have read for them.
        drafted: With `verify`, the tokens that were drafted, and `accepted` those that were right.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        client: Client | None = None,
        selection: Selection | None = None,
        prefill: Prefill | None = None,
        *,
        verify: int | None = None,
        **cache_options: Any,
    ) -> None:
        self.selection, self.prefill, self.verify = selection, prefill, verify
        self.bytes_read = self.dense_bytes = 0
        self.drafted = self.accepted = 0
        self._stores = Stores(client, cache_options)
        self._most_drafts()
        self._model, self._decoder = find_decoder(model)
        self._layouts: dict[object, Layout] = {}
        self._histories: weakref.WeakSet[History] = weakref.WeakSet()
        # The column at which generated tokens begin, where that is known.
        self._prompt_end: ContextVar[int | None] = ContextVar("prompt_end", default=None)
        self._stock_forward: Callable[..., Any] | None = None
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        decoder = self._decoder
        stock = decoder.config._attn_implementation
        if stock == interfaces.NAME:
            raise InvalidArgumentError("the model is already attached")
        if not decoder._can_set_attn_implementation():
            raise unsupported(f"{type(decoder).__name__}, which has no AttentionInterface")
        with contextlib.ExitStack() as undo:
            undo.callback(self._release)
            undo.callback(decoder.set_attn_implementation, stock)
            decoder.set_attn_implementation(interfaces.NAME)
            self._stock_forward = decoder.forward
            undo.enter_context(wrapping(decoder, "forward", self._forward))
            if hasattr(self._model, "generate"):
                undo.enter_context(wrapping(self._model, "generate", self._generate))
                undo.enter_context(verification.watching(self._model))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    @property
    def sequences(self) -> list[Sequence]:
        """All that it holds on servers, such as to `move` those that are `draining`."""
        shelves = (shelf for history in self._histories for shelf in history.shelves.values())
        return [one for shelf in shelves for one in shelf.sequences if isinstance(one, Sequence)]

    @property
    def channel_scales(self) -> Array | None:
        """Each layer's, once the model has been called. Another `attach` can be given them."""
        return self._stores.channel_scales

    def adopt(self, cache: Cache, attention_mask: Tensor | None = None) -> None:
        """Moves a `DynamicCache` into Winnow, as passing it to the model does.

        From then on `copy.deepcopy(cache)` is a fork, and `cache.crop` a truncation.
        """
        self._history_of(cache, real_tokens(attention_mask))

    def save(self, cache: Cache, path: str | os.PathLike[str]) -> None:
        """Writes the cache as it is now, for `load`. The file appears whole or not at all.

        A stock cache is first adopted. If it has padding, `adopt` it with its mask beforehand.
        """
        documents.save(path, cache, self._history_of(cache, None), self._decoder)

    def load(self, path: str | os.PathLike[str]) -> DynamicCache:
        """A new cache, from a file that any attachment of the same model has saved."""
        cache = caches.new_cache(self._decoder.config)
        documents.load(path, cache, self._history_of(cache, None), self._decoder)
        return cache

    def generating(self) -> contextlib.AbstractContextManager[None]:
        """A context manager, inside which all tokens count as generated, as drafts should."""
        return self._prompt_ending_at(0)

    def step(
        self, batch: Batch, layer: int, q: Tensor, new: KeysAndValues | None, **logits: Any
    ) -> Tensor:
        """One layer's attention for generated tokens. A subclass may watch it or change it."""
        return batch.attend(layer, q, new, **logits)

    @contextlib.contextmanager
    def _prompt_ending_at(self, column: int) -> Iterator[None]:
        before = self._prompt_end.set(column)
        try:
            yield
        finally:
            self._prompt_end.reset(before)

    def _generate(self, generate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Its calls of the model do not tell a prompt's last chunk from generated tokens."""
        names = ("attention_mask", "inputs_embeds", "input_ids", "inputs")
        given = [x for x in (*map(options.get, names), *arguments[:1]) if isinstance(x, Tensor)]
        drafts = getattr(options.get("generation_config"), "is_assistant", False)
        if drafts and options.get("attention_mask") is None and "input_ids" in options:
            # With no mask, it would take a generated pad token for padding, even in the cache.
            options["attention_mask"] = torch.ones_like(options["input_ids"])
        with contextlib.ExitStack() as stack:
            prompt_end = given[0].shape[1] if given and given[0].dim() > 1 else 1
            stack.enter_context(self._prompt_ending_at(prompt_end))
            if most := self._most_drafts():
                stack.enter_context(self._verifying(most, options))
            return generate(*arguments, **options)

    def _most_drafts(self) -> int:
        most = integer(self.verify, "verify") or 0
        limit = min(verification.MOST_DRAFTS, self._stores.rollback)
        if not 0 <= most <= limit:
            raise InvalidArgumentError(
                f"verify is {most}, and must be from 0 to {limit}, which rollback also limits"
            )
        return most

    @contextlib.contextmanager
    def _verifying(self, most: int, options: dict[str, Any]) -> Iterator[None]:
        verification.check(self._decoder.config, options)
        verifier = verification.Verifier(self._decoder.config, most, self._pace(), self.generating)
        try:
            with verifier.running():
                yield
        finally:
            self.drafted += verifier.drafted
            self.accepted += verifier.accepted

    def _pace(self) -> Pace:
        kinds = (layer.kind for layer in self._layout().layers)
        return Pace(self._model, (kind.cached(self._stores.fp8) for kind in kinds), self.selection)

    def _forward(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with contextlib.ExitStack() as stack:
            call, options = self._begin(stack, forward, arguments, options)
            output = forward(**options)
            self._end(call)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(
        self,
        stack: contextlib.ExitStack,
        forward: Callable[..., Any],
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> tuple[Forward, dict[str, Any]]:
        inputs = Inputs(forward, arguments, options)
        history = self._history_of(inputs.cache, inputs.mask)
        for shelf in history.shelves.values():
            stack.enter_context(shelf.store.lock)
        history.settle()
        inputs.fork_rows(history)
        if (end := self._prompt_end.get()) is not None:
            prompt_columns = end - history.columns
        else:
            prompt_columns = 0 if inputs.columns == 1 and history.columns > 0 else inputs.columns
        real = inputs.real_columns(history, prompt_columns)
        if self.verify and end != 0:  # All but drafts are exact, as a prompt's tokens are.
            prompt_columns = max(prompt_columns, inputs.columns)

        if not isinstance(self.prefill, Prefill | None):
            raise InvalidArgumentError(f"prefill is {self.prefill!r}, and must be a winnow.Prefill")
        if isinstance(self.selection, Prefill):
            raise InvalidArgumentError("selection is a Prefill, which belongs in prefill=")
        call = Forward(history, real, prompt_columns, self.selection, self.prefill, self.step)
        stack.callback(interfaces.running.reset, interfaces.running.set(call))
        return call, inputs.options

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self, call: Forward) -> None:
        bytes_read, dense_bytes = call.commit()
        self.bytes_read += bytes_read
        self.dense_bytes += dense_bytes

    def _history_of(self, cache: Cache, real: Tensor | None) -> History:
        if (history := caches.history_of(cache)) is not None:
            if history not in self._histories:
                raise InvalidArgumentError("the cache belongs to another `attach`")
            return history
        layout = self._layout()
        caches.check_stock(cache)
        history = History(layout, self._stores.open(layout), self._histories)
        caches.upload(cache, history, real)
        caches.install(cache, history, self._decoder.config)
        return history

    def _layout(self) -> Layout:
        """For the model as it is now, since keys follow its dtype, its device and autocast."""
        if self._stock_forward is None:
            raise InvalidArgumentError("the attachment works only inside its `with`")
        device = self._decoder.device
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        state = device, self._decoder.dtype, autocast
        if state not in self._layouts:
            stores = self._stores
            layout = survey(
                self._decoder, self._stock_forward, fp8=stores.fp8, find_scales=stores.lack_scales
            )
            stores.channel_scales = layout.channel_scales or stores.channel_scales
            self._layouts[state] = layout
        return self._layouts[state]

    def _release(self) -> None:
        self._stock_forward = None
        for history in list(self._histories):
            history.release()
