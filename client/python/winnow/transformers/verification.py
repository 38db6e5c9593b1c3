"""Verified decoding, beneath transformers' own loop.

`generate` still asks for one token's logits at a time, and chooses each token itself. A round
guesses what it will choose next, and computes the exact logits after all of those drafts in one
pass. They are handed out for as long as the guesses hold. So no draft can change the output.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import LinearAttentionLayer

from winnow.drafting import Pace
from winnow.transformers.caches import new_cache
from winnow.transformers.interfaces import CACHE_ARGUMENT
from winnow.transformers.layout import unsupported
from winnow.transformers.wrapping import wrapping

MOST_DRAFTS = 64

# Drafts go through these alone. Any other processor may keep a state, which drafts would spoil.
_STATELESS = (
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.MinPLogitsWarper,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.TypicalLogitsWarper,
)

_running: ContextVar["Verifier | None"] = ContextVar("verifier", default=None)


def can_verify(config: PreTrainedConfig) -> bool:
    return not any(isinstance(layer, LinearAttentionLayer) for layer in new_cache(config).layers)


def check(config: PreTrainedConfig, options: dict[str, Any]) -> None:
    """`options` are those of `generate`."""
    if not can_verify(config):
        raise unsupported("verify with a recurrent state, which cannot be taken back")
    for name in ("assistant_model", "custom_generate"):
        if options.get(name) is not None:
            raise unsupported(f"verify with {name}")


@contextlib.contextmanager
def watching(model: PreTrainedModel) -> Iterator[None]:
    """Within it, three of the model's methods go through the running verifier, if there is one."""

    def through(hook: Callable[..., Any]) -> Callable[..., Any]:
        def call(stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            if (verifier := _current()) is None:
                return stock(*arguments, **options)
            return hook(verifier, stock, *arguments, **options)

        return call

    with (
        wrapping(model, "_get_logits_processor", through(Verifier.configure)),
        wrapping(model, "prepare_inputs_for_generation", through(Verifier.prepare)),
        wrapping(model, "forward", through(Verifier.forward)),
    ):
        yield


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _current() -> "Verifier | None":
    return _running.get()


class Verifier:
    """For one call of `generate`. All rows of a batch go on, or go back, together.

    `drafting` gives a context manager, inside which the model's attention is sparse.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        most: int,
        pace: Pace,
        drafting: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self.drafted = self.accepted = 0
        self._config, self._most, self._pace, self._drafting = config, most, pace, drafting
        self._text: Tensor | None = None  # All tokens, if the next call is for a generated one.
        self._cache: Any = None
        # What the cache holds beyond the tokens that `generate` has fed, and the outputs after it.
        self._drafts: list[Tensor] = []
        self._outputs: list[Any] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(_running.reset, _running.set(self))
            stack.callback(self._drop_drafts)
            yield

    def configure(self, stock: Callable[..., Any], **options: Any) -> Any:
        self._generation = generation = options["generation_config"]
        if (mode := generation.get_generation_mode().value) not in ("greedy_search", "sample"):
            raise unsupported(f"verify with {mode.replace('_', ' ')}")
        if generation.output_hidden_states:
            raise unsupported("verify with output_hidden_states")
        processors = stock(**options)
        self._processors = [one for one in processors if type(one) in _STATELESS]
        return processors

    def prepare(self, stock: Callable[..., Any], text: Tensor, **options: Any) -> Any:
        """Wrong drafts go first, since a model may take its positions from the cache's length."""
        if self._drafts:
            right = torch.equal(self._drafts[0], text[:, -1:])
            self._pace.record(accepted=right, rejected=not right)
            if right:
                self.accepted += len(self._drafts.pop(0))
            else:
                self._drop_drafts()
        self._text = None if options.get("is_first_iteration") else text
        return stock(text, **options)

    def forward(self, stock: Callable[..., Any], *arguments: Any, **inputs: Any) -> Any:
        text, self._text = self._text, None
        if text is None or inputs["input_ids"].shape[1] > 1:
            return stock(*arguments, **inputs)
        if not self._outputs:
            self._run_round(stock, inputs, text)
        return self._outputs.pop(0)

    def _run_round(self, model: Callable[..., Any], inputs: dict[str, Any], text: Tensor) -> None:
        self._cache = cache = inputs[CACHE_ARGUMENT]
        length = cache.get_seq_length()
        positions = inputs.get("position_ids")
        most = min(
            self._most,
            self._generation.max_length - text.shape[1] - 1,
            self._room_after(length if positions is None else int(positions.max())),
        )
        count = self._pace.begin_round(most, len(text), length + 1)

        # The drafts are drawn with the random numbers that `generate` is about to use.
        generator = _copy_of_default_generator(text.device)
        with self._drafting(), contextlib.ExitStack() as undo:
            for nth in range(count):
                logits = model(**_following(inputs, text[:, -1:], nth)).logits
                undo.callback(cache.crop, -1)
                text = torch.cat([text, self._choose(text, logits[:, -1], generator)], dim=1)

        run = text[:, -count - 1 :]
        output = model(**_following(inputs, run, 0))
        self._drafts = list(run.split(1, dim=1))[1:]
        self._outputs = [type(output)(**{**output, "logits": x}) for x in output.logits.split(1, 1)]
        self.drafted += count * len(text)

    def _room_after(self, position: int) -> int:
        """The positions that exist after this one, and that RoPE treats as it does this one."""
        room = (getattr(self._config, "max_position_embeddings", None) or 2**31) - 1 - position
        rope = getattr(self._config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            to_switch = rope["original_max_position_embeddings"] - 1 - position
            room = min(room, to_switch) if to_switch >= 0 else room
        return int(room)

    def _choose(self, text: Tensor, logits: Tensor, generator: torch.Generator) -> Tensor:
        """[rows, 1]: what `generate` would choose from these logits."""
        generation, scores = self._generation, logits.to(text.device, torch.float32)
        for processor in self._processors:
            scores = processor(text, scores)
        if generation.do_sample:
            tokens = torch.multinomial(scores.softmax(1), 1, generator=generator)
        else:
            tokens = scores.argmax(1, keepdim=True)
        if generation._eos_token_tensor is None:
            return tokens
        last, padding = text[:, -1:], generation._pad_token_tensor.to(text.device)
        ended = torch.isin(last, generation._eos_token_tensor.to(text.device)) | (last == padding)
        return torch.where(ended, padding, tokens)

    def _drop_drafts(self) -> None:
        if self._drafts:
            self._cache.crop(-len(self._drafts))
        self._drafts, self._outputs = [], []


def _following(inputs: dict[str, Any], ids: Tensor, skipped: int) -> dict[str, Any]:
    """From the inputs of one token, those of `ids`, which begin `skipped` tokens after it."""
    count, changed = ids.shape[1], dict(inputs)
    for name, x in inputs.items():
        if x is None:
            continue
        if name == "input_ids":
            changed[name] = ids.to(x.device)
        elif name == "logits_to_keep":
            changed[name] = count
        elif name == "attention_mask":
            changed[name] = torch.nn.functional.pad(x, (0, skipped + count - 1), value=1)
        elif name in ("position_ids", "cache_position"):
            changed[name] = x + torch.arange(skipped, skipped + count, device=x.device)
        elif name.endswith("token_type_ids"):
            changed[name] = x.repeat_interleave(count, dim=-1)
    return changed


def _copy_of_default_generator(device: torch.device) -> torch.Generator:
    on_gpu = device.type == "cuda"
    state = torch.cuda.get_rng_state(device) if on_gpu else torch.get_rng_state()
    return torch.Generator(device).set_state(state)
