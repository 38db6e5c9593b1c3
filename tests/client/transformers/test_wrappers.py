"""Decoders inside other things, and under autocast."""

import peft
import pytest
import torch
import transformers

import winnow
from tiny_types import tiny_of_type
from winnow.transformers import attach

TRANSPORTS = ["lane"]


def decode(model, inputs):
    """The logits of a prompt's last token, and of two steps after it."""
    cache, logits = None, []
    columns = inputs["input_ids"].shape[1]
    for start, end in [(0, columns - 2), (columns - 2, columns - 1), (columns - 1, columns)]:
        own = {name: x[:, start:end] for name, x in inputs.items()}
        own["attention_mask"] = inputs["attention_mask"][:, :end]
        output = model(**own, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        logits.append(output.logits[:, -1].float())
    return torch.stack(logits)


def assert_as_stock(model, maybe_client, inputs, tolerance=1e-4):
    expected = decode(model, inputs)
    with attach(model, maybe_client) as attachment:
        actual = decode(model, inputs)
    assert attachment.dense_bytes > 0
    assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("architecture", ["llama", "deepseek_v3"])
def test_peft(maybe_client, make_model, prompts, architecture):
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["v_proj", "kv_b_proj"], init_lora_weights=False
    )
    model, inputs = peft.get_peft_model(make_model(architecture), adapters).eval(), prompts(257, 40)
    assert_as_stock(model, maybe_client, inputs)
    with attach(model, maybe_client, winnow.Selection(budget=128)) as attachment:
        model.generate(**inputs, max_new_tokens=1, prefill_chunk_size=256)
    assert attachment.dense_bytes == 0


@pytest.mark.parametrize("attached", ["the wrapper", "the model"])
def test_torch_compile(maybe_client, make_model, prompts, attached):
    torch.compiler.reset()
    model, inputs = make_model("llama", num_hidden_layers=2), prompts(40, 30)
    compiled = torch.compile(model, backend="eager")
    expected = decode(compiled, inputs)
    with attach(compiled if attached == "the wrapper" else model, maybe_client) as attachment:
        actual = decode(compiled, inputs)
    assert attachment.dense_bytes > 0
    for logits in (actual, decode(compiled, inputs)):
        torch.testing.assert_close(logits, expected, atol=2e-3, rtol=1e-3)


def test_a_multimodal_model_with_text_alone(maybe_client, make_model, prompts, device):
    """Gemma 3's processor adds token types, from which the model lays a pattern over its mask."""
    model, inputs = tiny_of_type("gemma3").to(device), prompts(40, 30)
    assert isinstance(model, transformers.Gemma3ForConditionalGeneration)
    inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    expected = model.generate(**inputs, max_new_tokens=8)
    assert_as_stock(model, maybe_client, inputs)
    with attach(model, maybe_client):
        assert model.generate(**inputs, max_new_tokens=8).tolist() == expected.tolist()
        inputs["token_type_ids"][:, 20:25] = 1
        with pytest.raises(winnow.InvalidArgumentError, match="not causal"):
            model(**inputs)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "deepseek_v3"])
def test_autocast(maybe_client, make_model, prompts, device, architecture):
    # With experts, rounding can send a token to another one, even under stock attention.
    no_experts = {"first_k_dense_replace": 4} if architecture == "deepseek_v3" else {}
    model, inputs = make_model(architecture, initializer_range=0.05, **no_experts), prompts(60, 40)
    expected = decode(model, inputs)
    with torch.autocast(device, torch.bfloat16):
        assert_as_stock(model, maybe_client, inputs, 0.03)
    with attach(model, maybe_client):
        with torch.autocast(device, torch.bfloat16):
            decode(model, inputs)
        torch.testing.assert_close(decode(model, inputs), expected, atol=1e-4, rtol=1e-4)
