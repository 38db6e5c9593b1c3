"""What cannot work is refused by name before any request, and the plug-in is idle until chosen."""

import subprocess
import sys

import pytest
import vllm
from engines import ON_GPU, generate, random_prompts

import winnow
from winnow.vllm.refusals import check_engine

VERIFIED = {"speculative_config": {"method": "winnow", "num_speculative_tokens": 2}}


def connector(name, **options):
    return {"kv_transfer_config": {"kv_connector": name, "kv_role": "kv_both", **options}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bugdet": 512}, "winnow has no setting 'bugdet'. Its settings are budget, ratio"),
        ({"budget": 3}, "budget is 3"),
        ({"budget": "many"}, "budget"),
        ({"dense": "false"}, "dense is 'false', and must be true or false"),
        ({"prefill": {"mas": 0.9}}, "prefill has no setting 'mas'"),
        ({"prefill": 2}, "mass is 2"),
        ({"server": 50051}, "address is 50051, and must be one address"),
        ({"server": "a:1,b:1"}, "address is 'a:1,b:1', and must be one address"),
        ({"server": {"address": "a:1", "token": "x"}}, "server has no setting 'token'"),
        ({"server": {"address": "a:1", "tls": "no"}}, "tls is 'no', and must be true or false"),
        (512, "winnow is 512, and must be a JSON object"),
    ],
)
def test_bad_settings(llama, settings, message):
    with pytest.raises(winnow.InvalidArgumentError, match=message), llama.engine(settings):
        pass


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("llama", {"block_size": 16}, "block_size not supported"),
        ("llama", {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        ("llama", connector("DecodeBenchConnector"), "DecodeBenchConnector, which may copy a part"),
        ("deepseek_v3", connector("ExampleConnector"), "ExampleConnector with MLA"),
        ("bloom", {}, "ALiBi"),
        ("lfm2", VERIFIED, "a recurrent state"),
        ("llama4_text", VERIFIED, "attention in chunks"),
    ],
)
def test_refusals(model_of, model_type, options, cause):
    errors = ValueError, winnow.InvalidArgumentError
    with pytest.raises(errors, match=cause), model_of(model_type).engine(**options):
        pass


def test_pipeline_parallelism_is_refused(llama):
    """The check is called directly, since such an engine would raise in other processes."""
    config = vllm.EngineArgs(llama.path, skip_tokenizer_init=True).create_engine_config()
    check_engine(config)
    config.parallel_config.pipeline_parallel_size = 2
    with pytest.raises(winnow.InvalidArgumentError, match="pipeline parallelism"):
        check_engine(config)


@pytest.mark.parametrize(
    "settings", [{"dense": True}, {"method": "blocks", "mass": 0.9, "prefill": True}]
)
def test_other_settings(llama, settings):
    with llama.engine(settings) as llm:
        llama.check_greedy(generate(llm, random_prompts(200), tokens=3))


def test_vllms_mla_prefill_is_replaced_only_where_it_refuses_the_model(model_of):
    """On a GPU it refuses float32. A draft model on another back end would need it."""
    with model_of("deepseek_v3").engine() as llm:
        replacement = llm.llm_engine.vllm_config.attention_config.mla_prefill_backend
    assert (replacement is not None) == ON_GPU


def test_registering_loads_nothing_more():
    code = (
        "import sys, vllm.plugins; vllm.plugins.load_general_plugins();"
        "print([name for name in sys.modules if name.startswith(('winnow.vllm', 'winnow.paged'))])"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert printed.splitlines()[-1] == "['winnow.vllm']"
