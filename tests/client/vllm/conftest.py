"""Real vLLM engines, in this process: on a GPU with CUDA graphs, and otherwise on the CPU."""

import functools
import os

import pytest
import torch
import transformers

os.environ |= {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
if not torch.cuda.is_available():
    # vLLM keeps Triton with no driver only if the GPUs look hidden.
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"

from engines import Model, tiny_model


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """A tiny random model of a type, or a real one by its name."""

    @functools.cache
    def make(name):
        if "/" in name:
            load = transformers.AutoModelForCausalLM.from_pretrained
            return Model(load(name, dtype=torch.float32), name)
        return Model.saved(tiny_model(name), tmp_path_factory.mktemp(name))

    return make


def pytest_generate_tests(metafunc):
    """A test that is marked `on_server_too` also runs with its pages on a server."""
    if metafunc.definition.get_closest_marker("on_server_too"):
        metafunc.parametrize("on_server", [False, True], ids=["local", "server"])


@pytest.fixture
def on_server():
    return False


@pytest.fixture
def model_of(saved_model, on_server):
    return lambda name: saved_model(name)._replace(on_server=on_server)


@pytest.fixture
def llama(model_of):
    return model_of("llama")
