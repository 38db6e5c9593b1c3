"""Tiny random models, with windows shorter than the tests' contexts."""

import functools

import pytest
import torch
import transformers

from tiny_types import tiny_of_type

SMALL = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,  # Large enough that attention is far from uniform.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "tie_word_embeddings": False,
}
ARCHITECTURES = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 24},
    "gemma2": {"sliding_window": 24, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 24, "num_local_experts": 4, "num_experts_per_tok": 2},
}
# With latents, shared keys, chunks, recurrent layers, and recurrence beside attention.
OTHER_ARCHITECTURES = ["deepseek_v3", "gemma3n_text", "llama4_text", "qwen3_next", "falcon_h1"]


def tiny_model(device, architecture, **changes):
    if architecture not in ARCHITECTURES:
        return tiny_of_type(architecture, eos_token_id=None, **changes).to(device)
    torch.manual_seed(0)
    config = SMALL | ARCHITECTURES[architecture] | changes
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(architecture, **config), attn_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.normal_(3, 1)
    return model.to(device).eval()


@pytest.fixture
def make_model(device):
    """They run beside the server: on the GPU if it does."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Idle ones would spin on the server's cores.
    with torch.no_grad():
        yield functools.partial(tiny_model, device)
    torch.set_num_threads(threads)


@pytest.fixture(params=[*ARCHITECTURES, *OTHER_ARCHITECTURES])
def model(request, make_model):
    return make_model(request.param)


@pytest.fixture(params=["process", "server"])
def maybe_client(request, client):
    """What `attach` takes, for a test that runs in both places."""
    return client if request.param == "server" else None


@pytest.fixture
def prompts(device):
    """Random prompts of these lengths, padded on the left, as `generate`'s arguments."""
    random = torch.Generator().manual_seed(1)

    def make(*lengths):
        mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
        ids = torch.randint(2, 97, mask.shape, generator=random) * mask
        return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}

    return make
