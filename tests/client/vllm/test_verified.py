"""The speculative method "winnow" gives the dense model's tokens, however bad the drafts are."""

import pytest
import torch
from engines import counter, generate, random_prompts

from winnow.drafting import Pace

POOR = {"budget": 112}


def speculation(drafts=4, **options):
    return {"speculative_config": {"method": "winnow", "num_speculative_tokens": drafts, **options}}


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "deepseek_v3", "gemma3n_text"])
def test_greedy_tokens_are_dense_though_many_drafts_are_wrong(model_of, model_type, count_drafts):
    model = model_of(model_type)
    with model.engine(POOR, max_num_batched_tokens=512, **speculation()) as llm:
        drafted = count_drafts()
        # One reaches the model's last position, and some are read in chunks while others draft.
        model.check_greedy(generate(llm, random_prompts(1010, 890, 700), tokens=14))
        assert sum(drafted) - counter(llm, "spec_decode_num_accepted_tokens") >= 8


@pytest.mark.parametrize("method", ["greedy", "probabilistic"])
def test_good_drafts_are_accepted(llama, method, count_drafts):
    sampling = {"temperature": 1, "seed": 0} if method == "probabilistic" else {}
    with llama.engine({"budget": 512}, **speculation(2, draft_sample_method=method)) as llm:
        drafted = count_drafts()
        results = generate(llm, random_prompts(990, 991, 992, 993), tokens=15, **sampling)
        assert counter(llm, "spec_decode_num_accepted_tokens") > 0.5 * sum(drafted) > 0
    assert llama.errors(results).max() < 1e-3


def test_nothing_is_drafted_within_the_budget(llama, count_drafts):
    with llama.engine(**speculation(draft_sample_method="probabilistic")) as llm:
        drafted = count_drafts()
        llama.check_greedy(generate(llm, random_prompts(900)))
        assert llama.errors(generate(llm, random_prompts(900), temperature=1)).max() < 1e-3
    assert drafted
    assert not any(drafted)


def test_drafting_stops_when_few_drafts_are_accepted(llama, count_drafts):
    with llama.engine(POOR, **speculation()) as llm:
        drafted = count_drafts()
        # The drafts know nothing of the bias.
        generate(llm, random_prompts(900), tokens=30, logit_bias={5: 100})
    assert all(drafted[:4])
    assert not any(drafted[-10:])


def test_sampled_tokens_have_the_dense_distribution_only_if_they_are_verified(llama):
    (prompt,), draws = random_prompts(641), 96

    def chi_square(**options):
        with llama.engine(POOR, max_num_seqs=32, **options) as llm:
            sampling = {"n": draws, "temperature": 0.3, "seed": 0, "logprobs": None}
            (result,) = generate(llm, [prompt], tokens=3, **sampling)
        # Under the dense distribution, a token's place in it is uniform.
        places, seeded = [], torch.Generator().manual_seed(0)
        for one in result.outputs:
            chances = (llama.dense_logprobs(prompt, one.token_ids) / 0.3).softmax(1)
            for row, token in list(zip(chances, one.token_ids, strict=True))[1:]:
                share = torch.rand((), generator=seeded)
                places.append(row[row > row[token]].sum() + share * row[token])
        seen, due = torch.stack(places).histc(5, 0, 1), len(places) / 5
        return ((seen - due) ** 2 / due).sum()

    limit = 18.5  # Four degrees of freedom pass it once in a thousand times.
    assert chi_square(**speculation(2, draft_sample_method="probabilistic")) < limit < chi_square()


@pytest.fixture
def count_drafts(monkeypatch):
    """Gives a list of each later round's drafts, so that vLLM's warm-up is not among them.

    vLLM's own count includes what stands in for the drafts that are left out.
    """
    begin_round, counts = Pace.begin_round, []

    def note(pace, most, rows, length):
        counts.append(rows * (count := begin_round(pace, most, rows, length)))
        return count

    def start():
        monkeypatch.setattr(Pace, "begin_round", note)
        return counts

    return start
