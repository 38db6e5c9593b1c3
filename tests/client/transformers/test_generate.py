"""`generate` through Winnow, against stock attention."""

import copy

import pytest
import torch
from transformers import DynamicCache

import winnow
from winnow.transformers import attach

TRANSPORTS = ["lane"]

SPARSE = winnow.Selection(budget=128)


def generate(model, inputs, tokens=12, **options):
    torch.manual_seed(2)
    return model.generate(
        **inputs, max_new_tokens=tokens, return_dict_in_generate=True, output_logits=True, **options
    )


def assert_same(actual, expected):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-3, rtol=1e-3)


def joined(ids, more):
    return {
        "input_ids": torch.cat([ids.expand(len(more["input_ids"]), -1), more["input_ids"]], 1),
        "attention_mask": torch.cat(
            [torch.ones_like(ids).expand(len(more["input_ids"]), -1), more["attention_mask"]], 1
        ),
    }


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([300], {}),
        ([1], {"tokens": 40}),
        ([70, 3, 41], {}),
        ([70, 3, 41], {"prefill_chunk_size": 32}),
        ([50, 33], {"do_sample": True, "num_return_sequences": 2}),
        ([50, 33], {"num_beams": 3}),
    ],
    ids=["greedy", "one token", "padded", "chunked", "sampled", "beams"],
)
def test_dense_mode_equals_stock_attention(client, maybe_client, model, prompts, lengths, options):
    inputs = prompts(*lengths)
    expected = generate(model, inputs, **options)
    with attach(model, maybe_client, winnow.DENSE):
        actual = generate(model, inputs, **options)
        assert not any(
            "keys" in vars(layer)
            for layer in actual.past_key_values.layers
            if hasattr(layer, "history")
        )
    assert_same(actual, expected)
    assert client.status().pages_in_use == 0
    assert_same(generate(model, inputs, **options), expected)


@pytest.mark.parametrize(
    "architecture", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "llama4_text"]
)
def test_assisted_decoding(maybe_client, make_model, prompts, architecture):
    model, assistant = make_model(architecture), make_model(architecture)
    assistant.lm_head.weight += 0.1 * torch.randn_like(assistant.lm_head.weight)
    assistant.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0)
    inputs = prompts(300)
    stock = generate(model, inputs, 30)
    # In transformers 5.17, an assistant with a sliding window cannot draft on stock attention.
    local = assistant if architecture in ("llama", "deepseek_v3") else make_model("llama")
    with attach(model, maybe_client, winnow.DENSE) as attachment:
        assert_same(generate(model, inputs, 30, assistant_model=local), stock)

        # Drafts are verified with the same selection that plain decoding uses.
        attachment.selection = SPARSE
        plain = generate(model, inputs, 30)
        with attach(assistant, maybe_client):
            assert_same(generate(model, inputs, 30, assistant_model=assistant), plain)


def test_an_assistant_goes_on_after_a_generated_pad_token(make_model, prompts):
    model, assistant, inputs = make_model("llama"), make_model("llama"), prompts(40)
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    stock = generate(model, inputs)
    pad = {"pad_token_id": int(stock.sequences[0, 42])}
    assistant.generation_config.update(**pad)
    with attach(assistant):
        assert_same(generate(model, inputs, assistant_model=assistant, **pad), stock)


@pytest.mark.parametrize("first_turn", ["attached", "stock"])
def test_a_second_turn_on_a_kept_cache(maybe_client, model, prompts, first_turn):
    def turn(inputs, cache):
        return generate(model, inputs, past_key_values=cache)

    first, more = prompts(60, 35), prompts(30, 30)
    cache = DynamicCache(config=model.config)
    ids = torch.cat([turn(first, cache).sequences, more["input_ids"]], 1)
    mask = torch.nn.functional.pad(first["attention_mask"], (0, 42), value=1)
    second = {"input_ids": ids, "attention_mask": mask}
    expected = generate(model, second)

    with attach(model, maybe_client, winnow.DENSE):
        if first_turn == "attached":
            turn(first, cache := DynamicCache())
        assert_same(turn(second, cache), expected)
        assert cache.get_seq_length() == expected.sequences.shape[1] - 1


def test_prompts_forked_from_one_prefix(client, maybe_client, model, prompts):
    prefix, questions = prompts(1000)["input_ids"], prompts(9, 4, 30)
    with attach(model, maybe_client, winnow.DENSE):
        cache = model(prefix).past_key_values
        pages = client.status().pages_in_use
        forks = [copy.deepcopy(cache) for _ in range(4)]
        assert client.status().pages_in_use == pages

        batch = generate(model, joined(prefix, questions), past_key_values=forks[0])
        rows = zip(questions["input_ids"], questions["attention_mask"], strict=True)
        unpadded = [torch.cat([prefix, ids[None, real.bool()]], 1) for ids, real in rows]
        alone = [
            generate(model, {"input_ids": ids}, past_key_values=fork)
            for ids, fork in zip(unpadded, forks[1:], strict=True)
        ]
        assert cache.get_seq_length() == 1000

    for row, ids in enumerate(unpadded):
        expected = generate(model, {"input_ids": ids})
        assert_same(alone[row], expected)
        # Padding after a prefix reaches a recurrent state, with stock attention too.
        if model.config.model_type not in ("qwen3_next", "falcon_h1"):
            assert batch.sequences[row, -12:].tolist() == expected.sequences[0, -12:].tolist()


def test_prompts_are_exact_and_generated_tokens_sparse(maybe_client, make_model, prompts):
    model, ids = make_model("llama"), prompts(900)["input_ids"]
    expected = model(ids).logits
    with attach(model, maybe_client, SPARSE) as attachment:
        first = model(ids[:, :600])
        second = model(ids[:, 600:899], past_key_values=first.past_key_values)
        logits = torch.cat([first.logits, second.logits], 1)
        torch.testing.assert_close(logits, expected[:, :899], atol=2e-3, rtol=1e-3)
        assert attachment.dense_bytes == 0

        model(ids[:, 899:], past_key_values=first.past_key_values)
        assert attachment.dense_bytes == 900 * 4 * 2 * 2 * 16 * 4
        assert 0 < attachment.bytes_read < attachment.dense_bytes / 5


def test_no_token_of_a_prompt_is_sparse(maybe_client, make_model, prompts):
    model, inputs = make_model("llama"), prompts(769)
    expected = model(**inputs).logits
    with attach(model, maybe_client, SPARSE) as attachment:
        chunked = generate(model, inputs, 1, prefill_chunk_size=256).logits[0]
        kept = model(**inputs, logits_to_keep=2).logits
        assert attachment.dense_bytes == 0
    torch.testing.assert_close(chunked, expected[:, -1], atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(kept, expected[:, -2:], atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("selection", "options"),
    [
        (SPARSE, {}),
        (winnow.Selection(budget=256, method="sample"), {"fp8": True}),
        (winnow.Selection(budget=512, mass=0.5), {"block_size": 32}),
        (winnow.Selection(ratio=0.2), {"representation": "min_max"}),
    ],
)
def test_the_process_and_a_server_read_the_same(client, make_model, prompts, selection, options):
    model, inputs, runs = make_model("gemma2"), prompts(900, 700), []
    for place in (client, None):
        with attach(model, place, selection, **options) as attachment:
            runs.append((generate(model, inputs), attachment.bytes_read, attachment.dense_bytes))
    assert_same(runs[0][0], runs[1][0])
    assert runs[0][1:] == runs[1][1:]
    assert runs[0][1] < runs[0][2] / 2


def test_drafts_of_ones_own_select_as_single_steps_do(maybe_client, make_model, prompts):
    model, ids = make_model("llama"), prompts(605)["input_ids"]
    with attach(model, maybe_client, SPARSE) as attachment:
        cache = model(ids[:, :600]).past_key_values
        with attachment.generating():
            together = model(ids[:, 600:], past_key_values=copy.deepcopy(cache)).logits
        alone = [model(one, past_key_values=cache).logits for one in ids[:, 600:].split(1, 1)]
    torch.testing.assert_close(together, torch.cat(alone, 1), atol=2e-3, rtol=1e-3)


def test_a_mask_passed_by_position(maybe_client, model, prompts):
    ids, mask = prompts(41, 20).values()
    expected = model(ids, mask).logits[:, -1]
    cache = model(ids[:, :40], mask[:, :40]).past_key_values
    with attach(model, maybe_client):
        continued = model(ids[:, 40:], mask, None, cache).logits[:, -1]
        whole = model(ids, mask).logits[:, -1]
    for actual in (continued, whole):
        torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("fp8", [False, True])
def test_heads_of_100_channels(maybe_client, make_model, prompts, fp8):
    model, inputs = make_model("llama", head_dim=100, initializer_range=0.05), prompts(300, 200)
    expected = generate(model, inputs, 3)
    with attach(model, maybe_client, fp8=fp8):
        actual = generate(model, inputs, 3)
    torch.testing.assert_close(
        actual.logits[1], expected.logits[1], atol=0.1 if fp8 else 2e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("architecture", "channels"), [("deepseek_v3", [4 * 40]), ("gemma3n_text", [64, 2 * 64])]
)
def test_latents_and_shared_keys_are_stored_once(
    client, make_model, prompts, architecture, channels
):
    """Only the layer that borrows through a window has a copy."""
    model = make_model(architecture)
    with attach(model, client):
        model(**prompts(10))
        specs = [cache.spec for cache in client.caches()]
    widths = (
        s.layers * s.kv_heads * (s.head_dim + s.value_dim * (not s.value_in_key)) for s in specs
    )
    assert sorted(widths) == channels


def test_a_first_prompt_sends_no_queries(client, model, prompts, monkeypatch):
    monkeypatch.setattr(winnow.Cache, "step", None)
    with attach(model, client):
        assert model(**prompts(50, 20)).past_key_values.get_seq_length() == 50


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(maybe_client, make_model, prompts, dtype):
    model, ids = make_model("gpt_oss", num_experts_per_tok=4).to(dtype), prompts(60)["input_ids"]
    expected = model(ids).logits[:, -10:].float()
    with attach(model, maybe_client):
        cache = model(ids[:, :-10]).past_key_values
        actual = model(ids[:, -10:], past_key_values=cache).logits.float()
    assert (actual - expected).norm() < 20 * torch.finfo(dtype).eps * expected.norm()
