"""What the commands that run a real model need of it."""

from typing import Any

import torch
import transformers

from winnow.client import Client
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


def device_name(model: Any, client: Client | None) -> str:
    """Where Winnow's attention runs."""
    if client is not None:
        return client.status().device_name
    return torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "CPU"


def cut_to_fit(tokenizer: Any, text: str, room: int) -> str:
    """The text, or its first `room` tokens, which it then says."""
    words = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    if len(words) <= room:
        return text
    print(f"The text has {len(words):,} tokens, of which the first {room:,} fit.")
    return str(tokenizer.decode(words[:room]))


def question_prompt(tokenizer: Any, text: str, question: str) -> list[int]:
    """In the model's chat format, if it has one."""
    if tokenizer.chat_template is None:
        return list(tokenizer(f"{text}\n\nQuestion: {question}\nAnswer:", verbose=False).input_ids)
    chat = [{"role": "user", "content": f"{text}\n\n{question}"}]
    words = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return list(tokenizer(words, add_special_tokens=False, verbose=False).input_ids)
