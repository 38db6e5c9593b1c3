"""`attach(model, verify=...)` gives the dense model's tokens, however bad the drafts are."""

import copy

import pytest
import torch
from test_generate import assert_same, generate, joined
from transformers import DynamicCache, StoppingCriteria
from transformers.generation.streamers import BaseStreamer

import winnow
from winnow.drafting import Pace
from winnow.transformers import attach

TRANSPORTS = ["lane"]

POOR = winnow.Selection(budget=112)
FAIR = winnow.Selection(budget=900)
WITHOUT_RECURRENCE = ["llama", "gemma2", "gpt_oss", "deepseek_v3", "gemma3n_text", "llama4_text"]


@pytest.fixture
def llama(make_model):
    return make_model("llama")


@pytest.fixture
def always_drafting(monkeypatch):
    monkeypatch.setattr(Pace, "begin_round", lambda pace, most, rows, length: max(0, most))


@pytest.mark.usefixtures("always_drafting")
@pytest.mark.parametrize("architecture", WITHOUT_RECURRENCE)
def test_greedy_tokens_are_dense_though_many_drafts_are_wrong(
    maybe_client, make_model, prompts, architecture
):
    model, inputs = make_model(architecture), prompts(1500, 1400)
    expected = generate(model, inputs, 30)
    with attach(model, maybe_client, POOR, verify=8) as attached:
        assert_same(generate(model, inputs, 30), expected)
    assert attached.drafted - attached.accepted >= 8


@pytest.mark.usefixtures("always_drafting")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.3},
        {"no_repeat_ngram_size": 2, "prefill_chunk_size": 333},
    ],
    ids=["greedy", "sampled", "processed", "chunked"],
)
def test_good_drafts_are_accepted_and_a_seed_gives_the_dense_text(llama, prompts, options):
    inputs = prompts(2000)
    expected = generate(llama, inputs, 60, **options)
    with attach(llama, selection=FAIR, verify=2) as attached:
        assert_same(generate(llama, inputs, 60, **options), expected)
    assert attached.drafted >= attached.accepted > 15


def test_sampled_tokens_have_the_dense_distribution_only_if_they_are_verified(llama, prompts):
    ids, draws = prompts(600)["input_ids"], 2000
    cache = llama(ids[:, :-1]).past_key_values
    # The first token is given, since it follows the prompt and is always exact.
    expected = llama(torch.cat([ids, ids[:, :1]], 1)).logits[0, -1].softmax(0) * draws

    def chi_square(**options):
        def first_is_given(text, scores):
            given = torch.full_like(scores, -torch.inf).index_fill_(1, ids[0, :1], 0)
            return given if text.shape[1] == ids.shape[1] else scores

        with attach(llama, selection=POOR, **options) as attached:
            attached.adopt(forks := copy.deepcopy(cache))
            sampling = {"do_sample": True, "top_k": 0, "logits_processor": [first_is_given]}
            inputs = {"input_ids": ids.expand(draws, -1), "past_key_values": forks}
            tokens = generate(llama, inputs, 3, **sampling).sequences[:, -2]
        assert (attached.drafted > 0) == bool(options)
        # Ten classes of tokens, so that each is expected often.
        classes = expected.argsort().argsort() * 10 // len(expected)
        seen, due = classes[tokens].bincount(minlength=10), classes.bincount(expected)
        return ((seen - due) ** 2 / due).sum()

    limit = 27.9  # Nine degrees of freedom pass it once in a thousand times.
    assert chi_square(verify=4) < limit < chi_square()


@pytest.mark.usefixtures("always_drafting")
def test_processors_criteria_and_streamers_see_what_they_would_without_drafts(llama, prompts):
    class Watcher(StoppingCriteria, BaseStreamer):
        def __init__(self):
            self.seen = []

        def __call__(self, text, scores, **options):
            self.seen.append(("stop?", text[0, 2000:].tolist()))
            return torch.tensor([text.shape[1] == 2021], device=text.device)

        def process(self, text, scores):
            self.seen.append(("process", text[0, 2000:].tolist()))
            forced = torch.tensor(len(self.seen), device=text.device)
            return scores.index_fill(1, forced, 9) if text.shape[1] % 5 == 0 else scores

        def put(self, tokens):
            self.seen.append(("put", tokens.tolist()))

        def end(self):
            self.seen.append("end")

    def watched():
        one = Watcher()
        hooks = {"stopping_criteria": [one], "logits_processor": [one.process], "streamer": one}
        return generate(llama, inputs, 40, **hooks).past_key_values.get_seq_length(), one.seen

    inputs = prompts(2000)
    expected = watched()
    with attach(llama, selection=FAIR, verify=8) as attached:
        assert watched() == expected
    assert attached.accepted > 0


@pytest.mark.usefixtures("always_drafting")
def test_rows_that_end_early_and_a_second_turn(llama, prompts):
    inputs, more = prompts(2000, 1990), prompts(5, 5)
    end = int(generate(llama, inputs, 5).sequences[0, -1])

    def two_turns():
        options = {"eos_token_id": end, "past_key_values": DynamicCache()}
        text = generate(llama, inputs, 20, **options).sequences
        second = joined(text, more)
        second["attention_mask"][:, :2000] = inputs["attention_mask"]
        return generate(llama, second, 10, **options)

    expected = two_turns()
    with attach(llama, selection=FAIR, verify=8) as attached:
        assert_same(two_turns(), expected)
    assert attached.accepted > 0


def test_drafts_stay_within_the_positions_that_a_model_has(make_model, prompts):
    model, inputs = make_model("gpt2", n_positions=1510), prompts(1500)
    stop = [lambda text, scores, **_: torch.tensor([text.shape[1] > 1510], device=text.device)]
    expected = generate(model, inputs, 50, stopping_criteria=stop)
    with attach(model, selection=POOR, verify=16) as attached:
        assert_same(generate(model, inputs, 50, stopping_criteria=stop), expected)
    assert attached.drafted > 0


def test_drafting_stops_where_it_does_not_pay(llama, prompts):
    with attach(llama, verify=8) as attached:
        generate(llama, prompts(2000), 20)
    assert attached.drafted == 0

    with attach(llama, selection=POOR, verify=8) as attached:
        generate(llama, prompts(500), 200, do_sample=True, logits_processor=[lambda _, x: -x])
    assert 0 < attached.drafted < 50


def test_a_plain_call_is_exact_too(llama, prompts):
    ids = prompts(500)["input_ids"]
    expected = llama(ids).logits[:, -1:]
    with attach(llama, selection=POOR, verify=8):
        actual = llama(ids[:, -1:], past_key_values=llama(ids[:, :-1]).past_key_values).logits
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("architecture", "options", "cause"),
    [
        ("llama", {"num_beams": 2}, "beam search"),
        ("llama", {"prompt_lookup_num_tokens": 3}, "assisted generation"),
        ("llama", {"output_hidden_states": True}, "output_hidden_states"),
        ("qwen3_next", {}, "a recurrent state"),
    ],
)
def test_refusals(make_model, prompts, architecture, options, cause):
    model = make_model(architecture)
    with (
        attach(model, verify=8),
        pytest.raises(winnow.InvalidArgumentError, match=f"verify with {cause}"),
    ):
        generate(model, prompts(20), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"verify": 65}, "verify is 65, and must be from 0 to 64"),
        ({"verify": -1}, "verify is -1"),
        ({"verify": 8, "rollback": 4}, "verify is 8, and must be from 0 to 4"),
        ({"verify": "8"}, "verify"),
    ],
)
def test_bad_numbers_of_drafts(llama, options, message):
    with pytest.raises(winnow.InvalidArgumentError, match=message):
        attach(llama, **options)
