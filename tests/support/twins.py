"""The same layers on a server and in this process, which must give the same results."""

import numpy as np
import torch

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
