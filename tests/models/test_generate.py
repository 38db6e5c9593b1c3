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
def test_dense_mode_equals_stock_attention(client, model, prompts, lengths, options):
    inputs = prompts(*lengths)
    expected = generate(model, inputs, **options)
    with attach(model, client, winnow.DENSE):
        actual = generate(model, inputs, **options)
        assert all(layer.keys is None for layer in actual.past_key_values.layers)
        kinds = set(getattr(model.config, "layer_types", None) or [0])
        assert len(client.caches()) == len(kinds)
        assert client.status().sequences == len(kinds) * len(actual.logits[0])
    assert_same(actual, expected)
    assert client.status().pages_in_use == 0
    assert_same(generate(model, inputs, **options), expected)


def test_assisted_decoding(client, model, make_model, prompts):
    assistant = make_model(model.config.model_type)
    assistant.lm_head.weight += 0.1 * torch.randn_like(assistant.lm_head.weight)
    assistant.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0)
    inputs = prompts(300)
    stock = generate(model, inputs, 30)
    # In transformers 5.17, an assistant with a sliding window cannot draft on stock attention.
    local = (
        assistant if getattr(model.config, "sliding_window", None) is None else make_model("llama")
    )
    with attach(model, client, winnow.DENSE) as attachment:
        assert_same(generate(model, inputs, 30, assistant_model=local), stock)

        # Drafts are verified with the same selection that plain decoding uses.
        attachment.selection = SPARSE
        plain = generate(model, inputs, 30)
        with attach(assistant, client):
            assert_same(generate(model, inputs, 30, assistant_model=assistant), plain)


@pytest.mark.parametrize("first_turn", ["attached", "stock"])
def test_a_second_turn_on_a_kept_cache(client, model, prompts, first_turn):
    def turn(inputs, cache):
        return generate(model, inputs, past_key_values=cache)

    first, more = prompts(60, 35), prompts(30, 30)
    cache = DynamicCache(config=model.config)
    ids = torch.cat([turn(first, cache).sequences, more["input_ids"]], 1)
    mask = torch.nn.functional.pad(first["attention_mask"], (0, 42), value=1)
    second = {"input_ids": ids, "attention_mask": mask}
    expected = generate(model, second)

    with attach(model, client, winnow.DENSE):
        if first_turn == "attached":
            turn(first, cache := DynamicCache())
        assert_same(turn(second, cache), expected)
        assert cache.get_seq_length() == expected.sequences.shape[1] - 1


def test_prompts_forked_from_one_prefix(client, model, prompts):
    prefix, questions = prompts(1000)["input_ids"], prompts(9, 4, 30)
    with attach(model, client, winnow.DENSE):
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
        assert batch.sequences[row, -12:].tolist() == expected.sequences[0, -12:].tolist()


def test_prompts_are_exact_and_generated_tokens_sparse(client, make_model, prompts):
    model, ids = make_model("llama"), prompts(900)["input_ids"]
    expected = model(ids).logits
    with attach(model, client, SPARSE) as attachment:
        first = model(ids[:, :600])
        second = model(ids[:, 600:899], past_key_values=first.past_key_values)
        logits = torch.cat([first.logits, second.logits], 1)
        torch.testing.assert_close(logits, expected[:, :899], atol=2e-3, rtol=1e-3)
        assert attachment.dense_bytes == 0

        model(ids[:, 899:], past_key_values=first.past_key_values)
        assert attachment.dense_bytes == 900 * 4 * 2 * 2 * 16 * 4
        assert 0 < attachment.bytes_read < attachment.dense_bytes / 5


def test_a_first_prompt_sends_no_queries(client, model, prompts, monkeypatch):
    monkeypatch.setattr(winnow.Cache, "step", None)
    with attach(model, client):
        assert model(**prompts(50, 20)).past_key_values.get_seq_length() == 50


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(client, make_model, prompts, dtype):
    model, ids = make_model("gpt_oss", num_experts_per_tok=4).to(dtype), prompts(60)["input_ids"]
    expected = model(ids).logits[:, -10:].float()
    with attach(model, client):
        actual = model(ids, logits_to_keep=10).logits.float()
    assert (actual - expected).norm() < 20 * torch.finfo(dtype).eps * expected.norm()
