"""What the host can see is an error. What only the device can see is NaN, and harms nothing."""

import re

import pytest
import torch

from paged_engine import poison
from winnow import InvalidArgumentError, Selection, paged

SELECTION = Selection(budget=128)
COUNT = 16


class Batch:
    """Three sequences of 200 tokens, whose last two are yet to be stepped."""

    def __init__(self, device):
        torch.manual_seed(0)
        self.device = device
        self.pages = poison(self.allocate())
        self.table = torch.randperm(COUNT)[:12].view(3, 4).to(device, torch.int32)
        self.lengths, self.starts = self.ints(200, 200, 200), self.ints(0, 2, 4, 6)
        prompt = self.plan(lengths=self.lengths - 2, query_starts=self.starts * 99)
        paged.append(prompt, self.pages, self.normal(594, 2), self.normal(594, 2))
        self.q, self.k, self.v = self.normal(6, 4), self.normal(6, 2), self.normal(6, 2)

    def allocate(self, count=COUNT, **spec):
        spec = {"kv_heads": 2, "head_dim": 32, "dtype": torch.float16, "device": self.device} | spec
        return paged.allocate(count, **{"channel_scales": None} | spec)

    def ints(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def normal(self, tokens, heads):
        return torch.randn(tokens, heads, 32).to(self.device, torch.float16)

    def plan(self, **changes):
        arguments = {"table": self.table, "lengths": self.lengths, "query_starts": self.starts}
        return paged.plan(
            self.pages, **arguments | {"q_heads": 4, "selection": SELECTION} | changes
        )

    def step(self, plan=None, **changes):
        arguments = {"pages": self.pages, "q": self.q, "k": self.k, "v": self.v}
        return paged.step(plan or self.plan(), **arguments | changes)

    def contents(self):
        tensors = self.pages.keys, self.pages.values, self.pages.sketches
        return torch.cat([x.view(torch.uint8).flatten(1) for x in tensors], 1)


@pytest.fixture
def batch(device):
    return Batch(device)


def changed(tensor, index, value):
    result = tensor.long()
    result[index] = value
    return result


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("field", "index", "value"),
    [
        *(
            ("table", (1, i), x)
            for i in (0, 3)
            for x in (-1, COUNT, 2**31 - 1, -(2**31), 2**32 + 1)
        ),
        *(("lengths", 1, x) for x in (-1, 1, 257, 2**31 - 1, -(2**31), 2**32 + 200)),
    ],
)
def test_a_number_out_of_range_gives_its_sequence_nan(batch, method, field, index, value):
    before = batch.contents()
    selection = Selection(budget=128, method=method)
    plan = batch.plan(selection=selection, **{field: changed(getattr(batch, field), index, value)})
    report = "return_tokens" if method == "sample" else "return_blocks"
    output, lse, read, *_ = batch.step(plan, return_lse=True, **{report: True})
    written = (batch.contents() != before).any(1).nonzero().flatten()
    assert sorted(written.tolist()) == sorted(batch.table[[0, 2], 3].tolist())

    assert output[2:4].isnan().all()
    assert lse[2:4].isnan().all()
    assert (read[2:4] == -1).all()
    expected = batch.step(batch.plan(selection=selection))
    assert torch.equal(output[[0, 1, 4, 5]], expected[[0, 1, 4, 5]])


def test_a_run_longer_than_max_query_tokens_gets_nan(batch):
    expected = batch.step()
    output = batch.step(batch.plan(query_starts=batch.ints(0, 2, 5, 6), max_query_tokens=2))
    assert output.isnan().all((1, 2)).tolist() == [False, False, True, True, True, False]
    assert torch.equal(output[[0, 1, 5]], expected[[0, 1, 5]])


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "starts",
    [(0, 4, 2, 6), (1, 2, 4, 6), (-2, 2, 4, 6), (0, 2, 4, 7), (0, 2**31 - 1, -(2**31), 6)],
    ids=str,
)
def test_query_starts_that_do_not_fit_the_tokens_give_all_nan(batch, starts):
    before = batch.contents()
    assert batch.step(batch.plan(query_starts=batch.ints(*starts))).isnan().all()
    assert torch.equal(batch.contents(), before)


@pytest.mark.sanitize
def test_padding_gets_zero_and_writes_nothing(batch):
    before = batch.contents()
    table = changed(batch.table, 1, -5)
    plan = batch.plan(table=table, lengths=[200, 0, 200], query_starts=[0, 2, 4, 4])
    out = torch.full_like(batch.q, torch.nan)
    output, lse = batch.step(plan, out=out, return_lse=True)
    assert output is out
    assert not out[2:].any()
    assert lse[2:].isneginf().all()
    assert (batch.contents() != before).any(1).nonzero().tolist() == [[batch.table[0, 3]]]
    assert torch.equal(out[:2], batch.step()[:2])


def test_a_plan_of_no_sequences_is_all_padding(batch):
    plan = batch.plan(table=batch.table[:0], lengths=[], query_starts=[0])
    assert not batch.step(plan, out=torch.ones_like(batch.q)).any()


def test_a_plan_keeps_nothing_of_its_tensors(batch):
    expected, plan = batch.step(), batch.plan()
    for x in (batch.table, batch.lengths, batch.starts):
        x.fill_(2**30)
    assert torch.equal(batch.step(plan), expected)


@pytest.mark.sanitize
def test_copying_leaves_out_numbers_out_of_range(batch):
    expected, (a, b, c, d) = batch.contents(), batch.table[0].tolist()
    paged.copy(batch.pages, [a, -1, COUNT, c], [b, c, d, 2**40])
    expected[b] = expected[a]
    assert torch.equal(batch.contents(), expected)


def test_input_as_it_comes_works_like_clean_input(batch):
    clean = batch.plan(prompts=torch.zeros_like(batch.lengths, dtype=torch.bool))
    expected = batch.step(clean)
    wide = torch.stack([batch.table, batch.table], 2)
    plan = batch.plan(
        table=wide[:, :, 0],
        lengths=batch.lengths.to(torch.uint8),
        query_starts=batch.starts.cpu().numpy().astype("int16"),
        prompts=[0, 0, 0],
    )
    q, k, _ = torch.cat([batch.q, batch.k, batch.v], 1).requires_grad_().split([4, 2, 2], 1)
    transposed = batch.v.mT.contiguous().mT
    assert torch.equal(batch.step(plan, q=q, k=k, v=transposed), expected)
    misaligned = torch.cat([batch.q.flatten()[:1], batch.q.flatten()])[1:].view_as(q)
    assert torch.equal(batch.step(clean, q=misaligned), expected)


def views(b, **changes):
    arrays = {"keys": b.pages.keys, "values": b.pages.values, "sketches": b.pages.sketches}
    return paged.Pages(**arrays | changes, channel_scales=None)


ERRORS = {
    "q has shape [6, 2, 32], and must be [tokens, q_heads, head_dim] = [6, 4, 32]": lambda b: (
        b.step(q=b.k)
    ),
    "q has shape [24, 32], and must have 3 dimensions": lambda b: b.step(q=b.q.flatten(0, 1)),
    "q has dtype float32, and must be float16": lambda b: b.step(q=b.q.float()),
    "q is a list, and must be a torch.Tensor": lambda b: b.step(q=[1]),
    "k has shape [5, 2, 32], and must be [tokens, kv_heads, head_dim] = [6, 2, 32]": lambda b: (
        b.step(k=b.k[1:])
    ),
    "v is a str, and must be a torch.Tensor": lambda b: b.step(v="v"),
    "v has dtype torch.int8, which Winnow does not take": lambda b: b.step(v=b.v.char()),
    "v is missing": lambda b: b.step(v=None),
    "out has dtype float32, and must be float16": lambda b: b.step(out=b.q.float()),
    "its rows must be contiguous and aligned to 16 bytes": lambda b: b.step(
        out=b.q.mT.contiguous().mT
    ),
    "scale is -1, and must be finite and above 0": lambda b: b.step(scale=-1),
    "soft_cap is 'a', and must be a number": lambda b: b.step(soft_cap="a"),
    "layer is -1, and must be from 0": lambda b: b.step(layer=-1),
    "sink_logits has shape [3], and must be [q_heads] = [4]": lambda b: b.step(
        sink_logits=b.lengths
    ),
    "method is sample, and return_blocks needs blocks": lambda b: b.step(
        b.plan(selection=Selection(method="sample")), return_blocks=True
    ),
    "method is blocks, and return_tokens needs sample": lambda b: b.step(
        b.plan(selection=Selection(method="blocks")), return_tokens=True
    ),
    "q_heads is 3, and must be a multiple of 2": lambda b: paged.channel_scales(b.q[:, :3], b.k),
    "the number of keys is 1, and must be from 2": lambda b: paged.channel_scales(b.q, b.k[:1]),
    "pages has keys of [15, 2, 64, 32]": lambda b: b.step(pages=b.allocate(15)),
    "table has dtype torch.float32, and must hold integers": lambda b: b.plan(
        table=b.table.float()
    ),
    "table has shape [12], and must have 2 dimensions": lambda b: b.plan(table=b.table.flatten()),
    "lengths has shape [4], and must be [sequences] = [3]": lambda b: b.plan(lengths=b.starts),
    "query_starts has shape [3], and must be [sequences + 1] = [4]": lambda b: b.plan(
        query_starts=b.lengths
    ),
    "prompts has shape [1], and must be [sequences] = [3]": lambda b: b.plan(prompts=[True]),
    "q_heads is 3, and must be a multiple of 2 from 2 to 1024": lambda b: b.plan(q_heads=3),
    "q_heads is 4.0, and must be an integer": lambda b: b.plan(q_heads=4.0),
    "window is 0, and must be from 1": lambda b: b.plan(window=0),
    "budget is 64, and the minimum is 111": lambda b: b.plan(selection=Selection(budget=64)),
    "only one of budget, ratio and dense": lambda b: b.plan(selection=Selection(512, 0.5)),
    "selection is 512, and must be a winnow.Selection": lambda b: b.plan(selection=512),
    "window is 9, and must be out's, None": lambda b: b.plan(window=9, out=b.plan()),
    "head_dim is 30, and must be a multiple of 8 from 8 to 576": lambda b: b.allocate(head_dim=30),
    "page_tokens is 16, and must be a multiple of 64": lambda b: b.allocate(page_tokens=16),
    "dtype is float64, and must be float16": lambda b: b.allocate(dtype=torch.float64),
    "count is 0, and must be at least 1": lambda b: b.allocate(0),
    "representation is 'max'": lambda b: b.allocate(representation="max"),
    "keys is on meta, and must be a strided tensor": lambda b: b.allocate(device="meta"),
    "values has shape [15, 2, 64, 32]": lambda b: views(b, values=b.pages.values[1:]),
    "sketches has shape [16, 2, 352]": lambda b: views(b, sketches=b.pages.sketches[..., 16:]),
    "FP8 pages need both fp8_scales and the dtype": lambda b: views(
        b, keys=b.pages.keys.view(torch.uint8)
    ),
    "target has shape [2], and must be source's = [1]": lambda b: paged.copy(b.pages, [0], [1, 2]),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(batch, message):
    before = batch.contents()
    with pytest.raises(InvalidArgumentError, match=re.escape(message)):
        ERRORS[message](batch)
    assert torch.equal(batch.contents(), before)


def test_a_tensor_on_another_device(batch, device):
    other = "meta" if device == "cpu" else "cpu"
    with pytest.raises(InvalidArgumentError, match=f"k is on {other}, and must be .*on {device}"):
        batch.step(k=batch.k.to(other))
    with pytest.raises(
        InvalidArgumentError, match=f"table is on {other}, and must be .*on {device}"
    ):
        batch.plan(table=batch.table.to(other))
