"""What is different when the pages are on a server."""

import pytest
from engines import generate, parameters, random_prompts, start_server
from test_start_up import connector

import winnow

TOKEN = "t" * 16


@pytest.mark.parametrize("model_type", ["llama", "gemma3n_text"])
def test_the_capacity_is_the_servers_and_the_engine_keeps_no_keys(model_of, model_type, tmp_path):
    (tmp_path / "tokens").write_text(f"{TOKEN} engine\n")
    (tmp_path / "token").write_text(f"{TOKEN}\r\n")
    model = model_of(model_type)
    with start_server(memory="256MiB", tokens=tmp_path / "tokens") as server:
        way = {"address": server.address, "shared_memory": True}
        settings = {"server": way | {"token_file": str(tmp_path / "token")}}
        with model.engine(settings, kv_cache_memory_bytes=None, gpu_memory_utilization=None) as llm:
            model.check_greedy(generate(llm, random_prompts(200)))
            (own_bytes,) = llm.apply_model(cache_bytes)
            status = winnow.connect(server.address, token=TOKEN).status()
    assert status.allocated_bytes > 0.9 * status.total_bytes
    assert own_bytes < status.allocated_bytes / 50


def cache_bytes(model):
    caches = [layer.kv_cache for layer in model.modules() if hasattr(layer, "kv_cache")]
    return max(cache.untyped_storage().nbytes() for cache in caches)


def test_a_lost_server_stops_the_engine_before_another_token(llama):
    with (
        start_server() as server,
        llama.engine({"server": {"address": server.address, "retry_for": 0.2}}) as llm,
    ):
        prompts = [{"prompt_token_ids": prompt} for prompt in random_prompts(50)]
        llm.enqueue(prompts, parameters(tokens=100), use_tqdm=False)
        llm.llm_engine.step()
        server.process.kill()
        with pytest.raises(winnow.NodeLostError, match=server.address):
            llm.wait_for_completion(use_tqdm=False)


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [("llama", connector("ExampleConnector"), "KV connectors"), ("lfm2", {}, "a recurrent state")],
)
def test_refusals(model_of, model_type, options, cause):
    model = model_of(model_type)._replace(on_server=True)
    message = f"Winnow with a server does not support {cause}"
    with pytest.raises(winnow.InvalidArgumentError, match=message), model.engine(**options):
        pass
