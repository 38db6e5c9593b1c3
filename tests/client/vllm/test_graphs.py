"""vLLM's capturing and padding, on the CPU. On a GPU, every other test has real CUDA graphs.

A stand-in for a graph runs the captured forward pass again. Like a graph, it ignores the batch that
was just built, and sees only the tensors that it was captured with.
"""

import pytest
import torch
from engines import ON_GPU, SMALL_BUDGET, counter, generate, random_prompts
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager, ModelCudaGraphManager
from vllm.v1.worker.workspace import init_workspace_manager

pytestmark = pytest.mark.skipif(ON_GPU, reason="it has real graphs")
FULL, MODE = CUDAGraphMode.FULL, CUDAGraphMode.FULL_DECODE_ONLY


@pytest.fixture
def capture(monkeypatch):
    """Gives an engine its graphs, and returns the tokens per sequence of those that it replays."""
    replayed = set()

    @torch.inference_mode()
    def record(manager, create_forward, *others):
        for shape in manager._capture_descs[FULL]:
            manager.graphs[shape] = create_forward(shape)
            manager.graphs[shape](FULL)
        manager._graphs_captured = True

    def replay(manager, shape):
        replayed.add(shape.uniform_token_count)
        manager.graphs[shape](FULL)

    def give_graphs(worker):
        runner, config = worker.model_runner, worker.vllm_config
        config.compilation_config.decode_cudagraph_capture_request_sizes = [1, 4]
        config.compilation_config.max_cudagraph_capture_size = 64
        lengths = {runner.decode_query_len: 4}
        runner.cudagraph_manager = ModelCudaGraphManager(config, runner.device, MODE, lengths)
        if runner.speculator:
            runner.speculator.init_cudagraph_manager(MODE)
        init_workspace_manager(runner.device)
        runner.capture_model()

    monkeypatch.setattr("vllm.platforms.current_platform.get_global_graph_pool", lambda: None)
    monkeypatch.setattr(CudaGraphManager, "capture", record)
    monkeypatch.setattr(CudaGraphManager, "run_fullgraph", replay)
    return lambda llm: llm.collective_rpc(give_graphs) and replayed


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3"])
@pytest.mark.on_server_too
def test_a_graph_serves_padded_batches_and_the_last_token_of_a_prompt(
    model_of, capture, model_type
):
    model, batches = model_of(model_type), [random_prompts(513), random_prompts(20, 300, 700)]
    with model.engine(SMALL_BUDGET, max_num_batched_tokens=256) as llm:
        expected = [model.errors(generate(llm, prompts)) for prompts in batches]
        llm.reset_prefix_cache()
        replayed = capture(llm)
        actual = [model.errors(generate(llm, prompts)) for prompts in batches]
    assert replayed == {1}
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.on_server_too
def test_graphs_draft_and_verify(llama, capture):
    speculation = {"method": "winnow", "num_speculative_tokens": 2}
    with llama.engine({"budget": 512}, speculative_config=speculation) as llm:
        replayed = capture(llm)
        llama.check_greedy(generate(llm, random_prompts(1010, 990, 980), tokens=14))
        assert counter(llm, "spec_decode_num_accepted_tokens") > 10
    assert replayed == {1, 3}
