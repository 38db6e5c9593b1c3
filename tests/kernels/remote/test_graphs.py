"""Calls inside real CUDA graphs. relay_test.cc has the same with a simulated GPU."""

import pytest
import torch

import winnow
from harness import paused, python
from twins import GraphDecoder


@pytest.fixture(autouse=True)
def _only_on_a_gpu(device):
    if device == "cpu":
        pytest.skip("only CUDA has graphs")


def test_a_replayed_graph_gives_what_local_pages_do(client):
    GraphDecoder(client).decode(300)


def test_after_a_stall_nothing_is_written_until_the_error_is_checked(start_server, shared_memory):
    server = start_server(memory="64MiB")
    with winnow.connect(server.address, shared_memory=shared_memory, timeout=2) as client:
        decoder = GraphDecoder(client)
        decoder.decode(70)
        decoder.lengths += 1
        with paused(server):
            decoder.graph.replay()
            assert decoder.output.isnan().all()
        decoder.lengths.fill_(5)
        decoder.inputs[1].fill_(torch.nan)
        decoder.graph.replay()
        with pytest.raises(winnow.DeadlineExceededError):
            client.check()
        decoder.lengths.fill_(70)
        decoder.decode(70)


def test_a_server_that_is_killed_in_the_middle_of_a_graph(start_server, shared_memory):
    server = start_server(memory="64MiB")
    with winnow.connect(server.address, shared_memory=shared_memory, retry_for=0.2) as client:
        GraphDecoder(client).check_that_it_survives_the_death_of(server)


def test_a_server_on_the_same_gpu_is_warned_of_once(server):
    program = f"""
        import torch
        from winnow import paged
        os.dup2(1, 2)
        for _ in range(2):
            with winnow.connect("{server.address}") as client:
                pages = client.allocate_pages(1, kv_heads=1, head_dim=8, channel_scales=None)
                paged.copy(pages, *torch.zeros(2, 0, dtype=torch.int32, device="cuda"))
    """
    assert python(program).count("use paged.allocate") == 1
