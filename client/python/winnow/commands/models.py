"""Loads a real model for the commands that run one."""

from typing import Any

import torch
import transformers

from winnow.errors import InvalidArgumentError


def load(name: str, *, float32: bool = False) -> tuple[Any, Any]:
    """The tokenizer and the model: on a GPU in its own dtype, or else in float32."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = "float32" if float32 or device == "cpu" else "auto"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"--model is {name!r}, which did not load: {error}") from None
    return tokenizer, model.to(device)


def longest_context(model: Any) -> int:
    return int(getattr(model.config.get_text_config(), "max_position_embeddings", 2**20))


def pool_bytes(model: Any, tokens: int) -> int:
    """A pool that holds this many tokens, with room for any representation."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(2.5 * config.num_hidden_layers * heads * dim * model.dtype.itemsize * tokens) + 2**28
