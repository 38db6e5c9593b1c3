"""An attachment's lifetimes, and what it refuses."""

import copy

import pytest
import torch
import transformers

import winnow
from winnow.transformers import attach

TRANSPORTS = ["grpc"]


@pytest.fixture
def model(make_model):
    return make_model("gemma2")


def fail_in_layer(model, layer, error):
    def fail(*arguments):
        raise error

    return model.model.layers[layer].register_forward_hook(fail)


def test_sequences_go_when_their_cache_does(client, model, prompts):
    with attach(model, client):
        model.generate(**prompts(40, 9), max_new_tokens=3, num_beams=2)
        assert client.status().sequences == 0


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_releases_everything(client, model, prompts, error):
    with pytest.raises(error), attach(model, client), fail_in_layer(model, 2, error):
        model.generate(**prompts(40), max_new_tokens=3)
    assert client.status().sequences == 0
    assert model.config._attn_implementation == "eager"
    assert not {"forward", "generate"} & {*vars(model), *vars(model.model)}


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failed_call_leaves_the_cache_as_it_was(maybe_client, model, prompts, error):
    ids = prompts(50)["input_ids"]
    expected = model(ids).logits[:, 40:]
    with attach(model, maybe_client):
        cache = model(ids[:, :40]).past_key_values
        with pytest.raises(error), fail_in_layer(model, 2, error):
            model(ids[:, :7], past_key_values=cache)
        actual = model(ids[:, 40:], past_key_values=cache).logits
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(("crop", "left"), [(-10, 40), (40, 40), (0, 50), (99, 50), (-99, 0)])
def test_crop_in_both_its_meanings(maybe_client, model, prompts, crop, left):
    inputs = prompts(55, 52)
    ids, mask = inputs.values()
    expected = model(**inputs).logits[:, -5:]
    with attach(model, maybe_client):
        cache = model(ids[:, :50], attention_mask=mask[:, :50]).past_key_values
        cache.crop(crop)
        assert cache.get_seq_length() == left
        actual = model(ids[:, left:], attention_mask=mask, past_key_values=cache).logits[:, -5:]
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


def test_a_window_limits_cropping(maybe_client, model, prompts):
    ids = prompts(600)["input_ids"]
    local = model(ids).past_key_values
    with attach(model, maybe_client, rollback=8) as attachment:
        attachment.adopt(local)
        with pytest.raises(winnow.FailedPreconditionError, match="cannot be cropped to 599"):
            local.crop(-1)
        cache = model(ids).past_key_values
        with pytest.raises(winnow.FailedPreconditionError, match="window"):
            cache.crop(-300)
        assert model(ids[:, :1], past_key_values=cache).past_key_values.get_seq_length() == 601


def test_a_cache_ends_with_its_attachment(maybe_client, model, prompts):
    ids = prompts(10)["input_ids"]
    with attach(model, maybe_client):
        cache = model(ids).past_key_values
    with pytest.raises(winnow.InvalidArgumentError, match="only inside its `attach`"):
        model(ids, past_key_values=cache)
    with pytest.raises(winnow.SequenceLostError, match="released"):
        cache.crop(-1)
    with attach(model, maybe_client), pytest.raises(winnow.InvalidArgumentError, match="another"):
        model(ids, past_key_values=cache)


def with_gradients(model, ids):
    with torch.enable_grad():
        model(ids)


def right_padded(ids):
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    return mask


def after(model, ids, **options):
    model(ids, past_key_values=model(ids).past_key_values, **options)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda m, x: m.generate(x, max_new_tokens=2, use_cache=False), "use_cache=False"),
        (
            lambda m, x: m.generate(x, max_new_tokens=2, cache_implementation="static"),
            "Static|mask",
        ),
        (lambda m, x: m(x, output_attentions=True), "output_attentions"),
        (lambda m, x: m(x, attention_mask=torch.zeros(2, 1, 8, 8)), "ready-made attention mask"),
        (lambda m, x: m(x, cu_seq_lens_q=torch.tensor([0, 8])), "cu_seq_lens_q"),
        (lambda m, x: m(x, is_causal=False), "causal"),
        (lambda m, x: m.train()(x), "dropout"),
        (lambda m, x: m(x, position_ids=torch.arange(8, device=x.device)[None] % 4), "packed"),
        (lambda m, x: m(x, right_padded(x)), "padding on the right"),
        (
            lambda m, x: m.generate(x, attention_mask=right_padded(x), max_new_tokens=2),
            "on the right",
        ),
        (lambda m, x: transformers.DynamicCache(list(m(x).past_key_values)), "copy.deepcopy"),
        (with_gradients, "gradients"),
        (lambda m, x: after(m, x, attention_mask=x > 0), r"shape \[2, 8\].*\[2, 16\]"),
        (lambda m, x: after(m, x, attention_mask=x.repeat(1, 2) < 0), "as it did"),
        (lambda m, x: m(x[:1], past_key_values=m(x).past_key_values), "multiple of the cache's 2"),
    ],
)
def test_what_a_call_cannot_have(maybe_client, make_model, prompts, call, named):
    model = make_model("llama", attention_dropout=0.5)
    with attach(model, maybe_client), pytest.raises(winnow.InvalidArgumentError, match=named):
        call(model, prompts(8, 8)["input_ids"])


def test_what_cannot_be_attached(client, model, make_model):
    t5 = transformers.T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=8)
    bloom = transformers.BloomConfig(hidden_size=8, n_layer=1, n_head=1, vocab_size=8)
    for other, options, named in [
        (transformers.T5ForConditionalGeneration(t5), {}, "encoder-decoder"),
        (transformers.BloomForCausalLM(bloom), {}, "no AttentionInterface"),
        (torch.nn.Linear(1, 1), {}, "must be a transformers model"),
        (make_model("llama"), {"rollback": -1}, "rollback is -1"),
        (make_model("llama"), {"budget": 512}, "no option 'budget'"),
        (model, {}, "already attached"),
    ]:
        with (
            attach(model, client),
            pytest.raises(winnow.InvalidArgumentError, match=named),
            attach(other, client, **options),
        ):
            pass


def test_what_needs_a_client(model):
    with pytest.raises(winnow.InvalidArgumentError, match="host needs a client"):
        attach(model, host=True)
    with pytest.raises(winnow.InvalidArgumentError, match="Pass a selection as selection="):
        attach(model, winnow.DENSE)


@pytest.mark.parametrize("layers", [[1], [0], [1, 3]], ids=["full", "sliding", "all full"])
def test_a_pruned_stock_cache_is_refused_and_left_alone(maybe_client, model, prompts, layers):
    ids = prompts(41)["input_ids"]
    cache = model(ids[:, :40]).past_key_values
    for layer in map(cache.layers.__getitem__, layers):
        layer.keys, layer.values = layer.keys[:, :, -10:], layer.values[:, :, -10:]
    with attach(model, maybe_client), pytest.raises(winnow.InvalidArgumentError, match="pruned"):
        model(ids[:, 40:], past_key_values=cache)
    assert cache.layers[layers[0]].keys.shape[2] == 10


def test_recurrent_states_do_not_outlive_a_failed_call(maybe_client, make_model, prompts):
    model, ids = make_model("qwen3_next"), prompts(10)["input_ids"]
    with attach(model, maybe_client):
        cache = model(ids).past_key_values
        with pytest.raises(RuntimeError), fail_in_layer(model, 2, RuntimeError):
            model(ids, past_key_values=cache)
        with pytest.raises(winnow.FailedPreconditionError, match="recurrent states"):
            model(ids, past_key_values=cache)


def test_the_pool_follows_what_is_held(make_model, prompts):
    """A long prompt, many steps and many forks leave a sliding layer a few pages."""
    model, ids = make_model("mistral"), prompts(3000)["input_ids"]
    with attach(model, rollback=0):
        cache = model(ids[:, :2000]).past_key_values
        for piece in ids[:, 2000:].split(20, dim=1):
            cache = model(piece, past_key_values=copy.deepcopy(cache)).past_key_values
        (shelf,) = cache.layers[0].history.shelves.values()
        assert len(shelf.store.layers[0]) <= 6


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_sparse_prefill_changes_only_the_tokens_past_4096(
    maybe_client, make_model, prompts, architecture
):
    model = make_model(architecture, num_hidden_layers=2, max_position_embeddings=8192)
    ids = prompts(4500)["input_ids"]

    def logits(prefill, cut):
        with attach(model, maybe_client, winnow.DENSE, prefill=prefill):
            first = model(ids[:, :cut])
            rest = model(ids[:, cut:], past_key_values=first.past_key_values)
        return torch.cat([first.logits, rest.logits], 1)[0]

    exact, sparse = logits(None, 4224), logits(winnow.Prefill(0.5), 4224)
    torch.testing.assert_close(sparse[:4096], exact[:4096], atol=2e-3, rtol=1e-3)
    assert (sparse[4096:] - exact[4096:]).abs().amax(1).min() > 2e-3
    torch.testing.assert_close(logits(winnow.Prefill(0.999), 4000), exact, atol=2e-3, rtol=1e-3)


def test_prefill_and_selection_are_not_mixed_up(model, prompts):
    for options in ({"selection": winnow.Prefill()}, {"prefill": winnow.Selection()}):
        with attach(model, **options), pytest.raises(winnow.InvalidArgumentError, match="prefill"):
            model(**prompts(5))
