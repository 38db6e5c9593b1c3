"""The same layers on a server and in this process, which must give the same results."""

import time

import numpy as np
import pytest
import torch

import winnow
from winnow import paged

Q_HEADS = 4
LAYER = {"kv_heads": 2, "head_dim": 32, "dtype": torch.float32, "channel_scales": None}


class Twins:
    def __init__(self, client, device, count=16, layers=1, **spec):
        self.client, self.device, self.spec = client, device, LAYER | spec
        self.remote = [client.allocate_pages(count, **self.spec) for _ in range(layers)]
        self.local = [paged.allocate(count, device=device, **self.spec) for _ in range(layers)]

    def new_tokens(self, count):
        """q, k and any v, as views of one tensor."""
        pages, dim = self.local[0], self.spec["head_dim"]
        heads = [Q_HEADS, pages.kv_heads, pages.kv_heads]
        q, k, v = torch.randn(count, sum(heads), dim).to(self.device, pages.dtype).split(heads, 1)
        return (q, k) if pages.value_in_key else (q, k, v[..., : pages.value_dim])

    def plan(self, table, lengths, starts, **options):
        batch = [torch.as_tensor(np.array(x), device=self.device) for x in (table, lengths, starts)]
        sides = self.remote, self.local
        return [paged.plan(side[0], *batch, q_heads=Q_HEADS, **options) for side in sides]

    def run(self, call, plans, *tensors, layers=None, **options):
        """Returns the last layer's results."""
        for layer in range(len(self.local)) if layers is None else layers:
            numbered = options if call is paged.append else options | {"layer": layer}
            actual = call(plans[0], self.remote[layer], *tensors, **numbered)
            expected = call(plans[1], self.local[layer], *tensors, **numbered)
            self.check()
            tolerance = 1e-4 if self.spec["dtype"] is torch.float32 else 2e-2
            close = {"atol": tolerance, "rtol": tolerance, "equal_nan": True}
            torch.testing.assert_close(actual, expected, **close)
        return actual

    def step(self, table, lengths, starts, **options):
        plans = self.plan(table, lengths, starts, **options)
        return self.run(paged.step, plans, *self.new_tokens(starts[-1]))

    def copy(self, source, target):
        pairs = [torch.tensor(x, device=self.device) for x in (source, target)]
        for pages in self.remote + self.local:
            paged.copy(pages, *pairs)

    def check(self):
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.client.check()


class GraphDecoder:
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

    def check_that_it_survives_the_death_of(self, server):
        """The server is killed in the middle of a replay."""
        self.decode(3)
        for _ in range(60):
            self.graph.replay()
        time.sleep(0.002)
        server.process.kill()
        assert self.output.isnan().all()
        with pytest.raises(winnow.NodeLostError):
            self.twins.client.check()
