"""SmolLM2 in vLLM: how far sampling is from dense, and the OpenAI server."""

import copy
import functools
import json
import socket
import subprocess
import time

import openai
import pytest
import torch
from engines import GPU_SHARE, ON_GPU, Model, generate
from transformers import AutoTokenizer, DynamicCache

import winnow
from large_channels import enlarge_key_channels
from winnow.commands.shared import DEFAULT_MODEL, read_text
from winnow.transformers import attach

pytestmark = pytest.mark.model
CONTEXT, STEPS, BUDGET = 1536, 48, 256
ROOM = {"max_model_len": 2048, "kv_cache_memory_bytes": 256 << 20} | GPU_SHARE


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(DEFAULT_MODEL)


def divergence(dense, sparse):
    return (dense.exp() * (dense - sparse)).sum(1)[1:].mean().item()


@torch.no_grad()
@pytest.mark.on_server_too
def test_sampling_is_as_near_to_dense_as_in_attach(model_of, on_server, tokenizer, tmp_path):
    """Large channels make that fail unless the scales are found, and again for new weights."""
    plain = model_of(DEFAULT_MODEL)
    changed = copy.deepcopy(plain.reference)
    enlarge_key_channels(changed, 16)
    outlying = Model.saved(changed, tmp_path)._replace(on_server=on_server)
    prompt = tokenizer(read_text(None)[:20_000]).input_ids[:CONTEXT]

    def check(llm, model):
        (head,), logits = llm.apply_model(lambda served: served.logits_processor), []
        with head.register_forward_hook(lambda _, __, x: logits.append(x.cpu())):
            (one,) = generate(llm, [prompt], tokens=STEPS, logprobs=None)[0].outputs
        own = torch.cat(logits)[-STEPS:].log_softmax(1)
        dense = model.dense_logprobs(prompt, one.token_ids)
        reference, cache = model.reference, DynamicCache()
        with attach(reference, selection=winnow.Selection(budget=BUDGET)) as attached:
            first = reference(torch.tensor([prompt]), cache=cache, logits_to_keep=1).logits
            with attached.generating():
                rest = reference(torch.tensor([one.token_ids[:-1]]), cache=cache).logits
        attached_kl = divergence(dense, torch.cat([first, rest], 1)[0].log_softmax(1))
        assert 1e-4 < attached_kl / 1.5 < divergence(dense, own) < attached_kl * 1.5

    with outlying.engine({"budget": BUDGET}, **ROOM) as llm:
        check(llm, outlying)
        reload = functools.partial(
            llm.collective_rpc, "reload_weights", kwargs={"weights_path": plain.path}
        )
        if on_server:
            with pytest.raises(winnow.InvalidArgumentError, match="new weights"):
                reload()
            return
        reload()
        llm.reset_prefix_cache()
        check(llm, plain)


@torch.no_grad()
def test_the_openai_server(model_of, tokenizer):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags = {
        "attention-backend": "CUSTOM",
        "additional-config": json.dumps({"winnow": {"budget": 2048}}),
        "host": "127.0.0.1",
        "port": port,
        "dtype": "float32",
        "max-num-seqs": 8,
        **{name.replace("_", "-"): value for name, value in ROOM.items()},
    }
    command = ["vllm", "serve", DEFAULT_MODEL, *(f"--{name}={x}" for name, x in flags.items())]
    if not ON_GPU:
        command += ["--enforce-eager", '--compilation-config={"custom_ops": ["none"]}']
    messages = [{"role": "user", "content": "What is the capital of France?"}]

    with subprocess.Popen(command) as server:
        try:
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
            while not is_listening(client):
                assert server.poll() is None
                time.sleep(0.5)
            reply = client.chat.completions.create(
                model=DEFAULT_MODEL, messages=messages, temperature=0, max_tokens=8
            )
        finally:
            server.terminate()

    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids = model_of(DEFAULT_MODEL).reference.generate(**inputs, do_sample=False, max_new_tokens=8)
    expected = tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    assert "Paris" in expected
    assert reply.choices[0].message.content == expected


def is_listening(client):
    try:
        return bool(client.with_options(max_retries=0).models.list().data)
    except openai.APIConnectionError:
        return False
