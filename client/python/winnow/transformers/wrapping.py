"""Finds a model's decoder, and gets between its methods and their callers."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from transformers import PreTrainedModel

from winnow.errors import InvalidArgumentError
from winnow.transformers.layout import unsupported


def find_decoder(wrapper: torch.nn.Module) -> tuple[PreTrainedModel, PreTrainedModel]:
    """The model within any wrappers, and the part of it that has the attention layers."""
    modules = wrapper.modules() if isinstance(wrapper, torch.nn.Module) else ()
    if (model := next((one for one in modules if isinstance(one, PreTrainedModel)), None)) is None:
        raise InvalidArgumentError(
            f"model is a {type(wrapper).__name__}, and must be a transformers model"
        )
    if model.config.is_encoder_decoder:
        raise unsupported(f"{model.config.model_type}, an encoder-decoder")
    decoder: Any = model.get_decoder()
    # Some models call their output layer the decoder.
    decoder = decoder if isinstance(decoder, PreTrainedModel) else model.base_model
    return model, decoder


def wrapping(
    owner: object, name: str, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[Any]:
    """Within it, a method's calls go to `wrapper`, whose first argument is the method."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(method, *arguments, **options)

    return patch.object(owner, name, wrapped)
