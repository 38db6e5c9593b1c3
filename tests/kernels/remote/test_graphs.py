"""Calls inside real CUDA graphs. relay_test.cc has the same with a simulated GPU."""

import time

import pytest
import torch

import winnow
from harness import paused, python
from twins import Q_HEADS, Twins
from winnow import paged


@pytest.fixture(autouse=True)
def _only_on_a_gpu(device):
    if device == "cpu":
        pytest.skip("only CUDA has graphs")


class Decoder:
    """Two sequences, whose next token is one graph on the remote side, and eager on the other."""

    def __init__(self, client):
        self.twins = Twins(client, "cuda", layers=3)
        self.table = torch.randperm(16, dtype=torch.int32, device="cuda").view(2, 8)
        self.lengths, self.starts = self.table.new_zeros(2), self.table.new_tensor([0, 1, 2])
        self.inputs = self.twins.new_tokens(2)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output = self.forward(self.twins.remote)

    def forward(self, layers):
        options = {"q_heads": Q_HEADS, "selection": winnow.Selection(budget=128)}
        plan = paged.plan(layers[0], self.table, self.lengths, self.starts, **options)
        q, k, v = self.inputs
        output = torch.zeros_like(q)
        for layer, pages in enumerate(layers):
            torch.cuda._sleep(10**5)
            output = paged.step(plan, pages, q, k, v + output[:, :2], layer=layer)
        return output

    def decode(self, tokens):
        for _ in range(tokens):
            self.lengths += 1
            for x in self.inputs:
                x.normal_()
            self.graph.replay()
            expected = self.forward(self.twins.local)
            torch.testing.assert_close(self.output, expected, atol=1e-3, rtol=1e-3)
        self.twins.check()


def test_a_replayed_graph_gives_what_local_pages_do(client):
    Decoder(client).decode(300)


def test_after_a_stall_nothing_is_written_until_the_error_is_checked(start_server, shared_memory):
    server = start_server(memory="64MiB")
    with winnow.connect(server.address, shared_memory=shared_memory, timeout=2) as client:
        decoder = Decoder(client)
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
        decoder = Decoder(client)
        decoder.decode(3)
        for _ in range(60):
            decoder.graph.replay()
        time.sleep(0.002)
        server.process.kill()
        assert decoder.output.isnan().all()
        with pytest.raises(winnow.NodeLostError):
            client.check()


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
