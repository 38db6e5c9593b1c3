"""With a budget above the context, vLLM on Winnow gives transformers' tokens."""

import pytest
import torch
from engines import ON_GPU, SMALL_BUDGET, counter, generate, parameters, random_prompts

# With windows, a soft cap, chunks, a latent and shared keys.
TYPES = ["llama", "mistral", "gemma2", "llama4_text", "deepseek_v3", "gemma3n_text"]


@pytest.mark.parametrize("model_type", TYPES)
@pytest.mark.on_server_too
def test_prompts_in_chunks_beside_generated_tokens(model_of, model_type):
    model = model_of(model_type)
    with model.engine(max_num_batched_tokens=128) as llm:
        model.check_greedy(generate(llm, random_prompts(1, 60, 300, 129)))


@pytest.mark.skipif(not ON_GPU, reason="it needs a GPU")
def test_a_cache_that_vllm_grows_after_capturing_its_graphs(llama):
    """That is vLLM's default, which a fixed size turns off."""
    with llama.engine(kv_cache_memory_bytes=None) as llm:
        assert llm.llm_engine.vllm_config.cache_config.enable_extensible_kv_cache
        llama.check_greedy(generate(llm, random_prompts(1, 60, 900)))


def test_recurrent_layers(model_of):
    model = model_of("lfm2")
    with model.engine(max_num_batched_tokens=128) as llm:
        model.check_greedy(generate(llm, random_prompts(1, 60, 300, 129)))


@pytest.mark.on_server_too
def test_layers_that_share_keys_may_skip_a_prompt(model_of):
    model = model_of("gemma3n_text")
    with model.engine(kv_sharing_fast_prefill=True) as llm:
        model.check_greedy(generate(llm, random_prompts(60, 300)))


@pytest.mark.on_server_too
def test_a_last_chunk_of_one_token_is_exact(llama):
    with llama.engine(SMALL_BUDGET, max_num_batched_tokens=256) as llm:
        errors = llama.errors(generate(llm, random_prompts(513), tokens=2))
    assert errors[0, 0] < 1e-3 < errors[0, 1]


@pytest.mark.on_server_too
def test_prefixes_are_shared_within_a_pass_and_after_it(llama):
    (text,) = random_prompts(600)
    with llama.engine() as llm:
        # vLLM puts the short remainders first, before the prompt that writes their pages.
        for prompts in ([text, text[:513], text[:300]], [text[:512], [*text, 5]]):
            results = generate(llm, prompts)
            llama.check_greedy(results)
        assert [result.num_cached_tokens for result in results] == [448, 576]


@pytest.mark.on_server_too
def test_prompts_share_new_pages_while_another_request_decodes(llama):
    text, other = random_prompts(300, 5)
    with llama.engine() as llm:
        llm.enqueue([{"prompt_token_ids": other}], parameters(), use_tqdm=False)
        llm.llm_engine.step()
        results = generate(llm, [text, text[:257]])
    assert results[2].num_cached_tokens == 256
    llama.check_greedy(results)


@pytest.mark.on_server_too
def test_preemption(llama):
    with llama.engine(num_gpu_blocks_override=9, max_model_len=256) as llm:
        llama.check_greedy(generate(llm, random_prompts(125, 124, 123, 122), tokens=10))
        assert counter(llm, "num_preemptions") > 0


@pytest.mark.on_server_too
def test_parallel_samples(llama):
    with llama.engine() as llm:
        results = generate(llm, random_prompts(200), n=3, temperature=1, seed=0)
    assert len({tuple(one.token_ids) for one in results[0].outputs}) == 3
    assert llama.errors(results).max() < 1e-3


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
@pytest.mark.on_server_too
def test_speculation(llama, model_of, method):
    drafter = {"prompt_lookup_max": 2, "prompt_lookup_min": 1}
    if method == "draft_model":
        drafter = {"model": model_of("mistral").path, "attention_backend": "CUSTOM"}
    speculation = {"method": method, "num_speculative_tokens": 3, **drafter}
    with llama.engine(speculative_config=speculation) as llm:
        llama.check_greedy(generate(llm, random_prompts(120, 60), tokens=12))
        assert counter(llm, "spec_decode_num_draft_tokens") > 0
        assert method == "ngram" or counter(llm, "spec_decode_num_accepted_tokens") > 0


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3"])
@pytest.mark.on_server_too
def test_fp8_is_off_by_its_rounding_alone(model_of, model_type):
    model = model_of(model_type)
    with model.engine(kv_cache_dtype="fp8") as llm:
        errors = model.errors(generate(llm, random_prompts(300, 70)))
    assert 1e-3 < errors.mean() < 0.1


@pytest.mark.on_server_too
def test_blocks_of_several_pages(llama):
    with llama.engine(block_size=192) as llm:
        llama.check_greedy(generate(llm, random_prompts(190, 400)))


@pytest.mark.on_server_too
def test_tensor_parallelism_draws_what_one_rank_does(llama):
    prompts = random_prompts(100, 700)
    with llama.engine(SMALL_BUDGET) as llm:
        alone = llama.errors(generate(llm, prompts, tokens=4))
    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    with llama.engine(SMALL_BUDGET, tensor_parallel_size=2) as llm:
        results = generate(llm, prompts, tokens=4)
    llama.check_greedy(results[:1])
    assert alone[1, 1:].min() > 0.02
    torch.testing.assert_close(llama.errors(results), alone, atol=2e-3, rtol=0)


def test_a_connector_carries_sketches_to_another_engine(llama, tmp_path):
    transfer = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
    }
    runs = []
    for _ in range(2):
        with llama.engine(SMALL_BUDGET, kv_transfer_config=transfer) as llm:
            runs.append(generate(llm, random_prompts(700)))
    assert [run[0].num_cached_tokens for run in runs] == [0, 640]
    torch.testing.assert_close(*map(llama.errors, runs), atol=1e-3, rtol=0)
