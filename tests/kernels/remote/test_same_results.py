"""Pages on a server give what local ones do, also for a bad batch."""

import re

import numpy as np
import pytest
import torch

import winnow
from twins import LAYER, Q_HEADS
from winnow import Selection, paged

STRAY = 2**31 - 1
SAMPLE, BLOCKS = Selection(budget=192), Selection(budget=192, method="blocks")
SCALES = torch.linspace(0.5, 2, 64).view(2, 32)
KINDS = {
    "plain": ({"channel_scales": SCALES}, {"selection": SAMPLE, "first_head": 6}),
    "blocks": ({"dtype": torch.bfloat16, "value_dim": 16}, {"selection": BLOCKS}),
    "mass": ({}, {"selection": Selection(budget=256, mass=0.5)}),
    "dense": ({"dtype": torch.float16}, {"selection": winnow.DENSE}),
    "window": ({}, {"selection": SAMPLE, "window": 250}),
    "latent": ({"kv_heads": 1, "value_dim": 16, "value_in_key": True}, {"selection": SAMPLE}),
    "fp8": ({"fp8": True, "dtype": torch.float16, "page_tokens": 192}, {"selection": SAMPLE}),
    "bounds": ({"representation": "min_max", "block_size": 32}, {"selection": BLOCKS}),
}


def passes(rng, twins, window, count):
    """An engine whose sequences grow, roll back, fork, leave and change places."""
    page, free = twins.local[0].page_tokens, list(rng.permutation(len(twins.local[0])))
    live = []
    for _ in range(count):
        if live and (rng.random() < 0.15 or len(live) > 4):
            free += live.pop(rng.integers(len(live)))["pages"]
        if not live or rng.random() < 0.2:
            live.append({"pages": [], "length": 0})
        elif rng.random() < 0.2 and (source := live[0]["pages"]):
            live.append({"pages": [free.pop() for _ in source], "length": live[0]["length"]})
            twins.copy(source, live[-1]["pages"])
        if rng.random() < 0.2:
            rng.shuffle(live)
        counts = [rng.choice([0, 1, 1, 3]) if one["length"] else 330 for one in live]
        for one, tokens in zip(live, counts, strict=True):
            one["length"] = max(one["length"] - rng.choice([0, 0, 0, 9]), 0) + tokens
            while len(one["pages"]) * page < one["length"]:
                one["pages"].append(free.pop())
        table = np.full((len(live), max(len(one["pages"]) for one in live) + 1), STRAY)
        for row, one, tokens in zip(table, live, counts, strict=True):
            first = max(0, one["length"] - tokens + 1 - window) // page if window else 0
            row[first : len(one["pages"])] = one["pages"][first:]
        lengths = [
            one["length"] * (rng.random() > 0.1 or n > 3)
            for one, n in zip(live, counts, strict=True)
        ]
        yield table, lengths, np.cumsum([0, *counts]), np.array(counts) > 3


@pytest.mark.parametrize("kind", KINDS)
def test_an_engines_passes(make_twins, kind):
    spec, options = KINDS[kind]
    twins, rng = make_twins(count=64, layers=3, **spec), np.random.default_rng(0)
    report = "return_tokens" if options["selection"] is SAMPLE else "return_blocks"
    logits = {"scale": 0.2, "soft_cap": 9.0, "sink_logits": torch.randn(Q_HEADS).to(twins.device)}
    for number, (*batch, prompts) in enumerate(passes(rng, twins, options.get("window"), 40)):
        plans = twins.plan(*batch, prompts=prompts, **options)
        q, *new = twins.new_tokens(batch[2][-1] + number % 3)
        if number % 4:
            twins.run(paged.step, plans, q, *new, scale=0.1)
            continue
        twins.run(paged.append, plans, *new)
        # A layer that misses a plan needs the next one's whole table.
        twins.run(paged.attend, twins.plan(*batch, **options), q, layers=[1], scale=0.1)
        twins.run(paged.attend, plans, q, return_lse=True, **logits, **{report: True})


def test_a_prompt_that_fits_neither_a_lane_nor_a_launch(make_twins):
    twins = make_twins(count=80, head_dim=256)
    batch = [range(80)], [5000], [0, 5000]
    plans = twins.plan(*batch, prompts=[True], prefill=winnow.Prefill(0.5))
    q, k, v = twins.new_tokens(5000)
    twins.run(paged.step, plans, q, k, v, return_lse=True)
    with pytest.raises(winnow.InvalidArgumentError, match="on a server, prefill goes with neither"):
        paged.attend(plans[0], twins.remote[0], q, return_tokens=True)


def test_more_plans_in_use_than_the_server_keeps(make_twins):
    twins = make_twins()
    twins.step([range(16)], [1000], [0, 1000])
    plans = [twins.plan([range(16)], [100 + 60 * i], [0, 1], selection=SAMPLE) for i in range(12)]
    for pair in plans * 3:
        twins.run(paged.attend, pair, twins.new_tokens(1)[0])


@pytest.mark.parametrize(
    ("table", "lengths", "starts", "spoilt"),
    [
        *(([4, 5, 6, x], [200, 200, 200], [0, 2, 4, 6], [2, 3]) for x in (-1, 16, STRAY, 2**32)),
        *(([4, 5, 6, 7], [200, x, 200], [0, 2, 4, 6], [2, 3]) for x in (-1, 1, 257, STRAY)),
        ([4, 5, 6, 7], [200, 200, 200], [0, 1, 5, 6], [1, 2, 3, 4]),
        *(
            ([4, 5, 6, 7], [200, 200, 200], starts, [0, 1, 2, 3, 4, 5])
            for starts in ([0, 4, 2, 6], [1, 2, 4, 6], [0, 2, 4, 7], [0, STRAY, -STRAY, 6])
        ),
    ],
    ids=str,
)
def test_a_number_out_of_range_gives_nan_and_writes_nothing(
    make_twins, table, lengths, starts, spoilt
):
    twins, sound = make_twins(), np.arange(12).reshape(3, 4)
    twins.step(sound, [200] * 3, [0, 200, 400, 600])
    plans = twins.plan([sound[0], table, sound[2]], lengths, starts, max_query_tokens=3)
    output, *_ = twins.run(
        paged.step, plans, *twins.new_tokens(6), return_lse=True, return_tokens=True
    )
    assert output.isnan().all((1, 2)).nonzero().flatten().tolist() == spoilt

    twins.copy([0, -1, 16, 1], [12, 2, 3, 2**40])
    everything = twins.plan([range(16)], [1024], [0, 1], selection=winnow.DENSE)
    twins.run(paged.attend, everything, twins.new_tokens(1)[0])


def test_calls_with_no_tokens_or_no_sequences(make_twins):
    twins = make_twins()
    assert twins.step([[0]], [0], [0, 0]).shape == (0, Q_HEADS, 32)
    plans = twins.plan(np.zeros((0, 2), int), np.zeros(0, int), [0])
    assert not twins.run(paged.step, plans, *twins.new_tokens(2)).any()
    twins.copy([], [])


def test_torch_compile_sees_no_break(make_twins):
    torch.compiler.reset()
    twins = make_twins(layers=2)

    def forward(layers, table, lengths, starts, q, k, v):
        plan = paged.plan(layers[0], table, lengths, starts, q_heads=Q_HEADS, selection=SAMPLE)
        for pages in layers:
            paged.append(plan, pages, k, v)
            paged.copy(pages, table[0, 1:2], table[0, :1])
            q = q + paged.attend(plan, pages, q)
        return q

    compiled = torch.compile(forward, fullgraph=True)
    for length in (300, 600):
        batch = [torch.tensor(x, device=twins.device) for x in ([[*range(16)]], [length], [0, 300])]
        inputs = *batch, *twins.new_tokens(300)
        actual, expected = compiled(twins.remote, *inputs), forward(twins.local, *inputs)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("count", "changes", "message"),
    [
        (0, {}, "count is 0, and must be from 1"),
        (1.5, {}, "count is 1.5, and must be an integer"),
        (1, {"head_dim": 30}, "head_dim is 30, and must be a multiple of 8"),
        (1, {"page_tokens": 16}, "page_tokens is 16, and must be a multiple of 64"),
        (1, {"dtype": torch.float64}, "dtype is float64, and must be float16"),
        (1, {"channel_scales": -SCALES}, "an entry of channel_scales is -0.5"),
        (1, {"channel_scales": SCALES.T}, "channel_scales has shape [32, 2], and must be"),
    ],
)
def test_bad_specs(client, count, changes, message):
    with pytest.raises(winnow.InvalidArgumentError, match=re.escape(message)):
        client.allocate_pages(count, **LAYER | changes)


def test_a_plan_is_for_remote_pages_or_for_local_ones(make_twins):
    twins = make_twins()
    plans, tensors = twins.plan([[0]], [1], [0, 1]), twins.new_tokens(1)
    for plan, pages in zip(plans, (twins.local, twins.remote), strict=True):
        with pytest.raises(winnow.InvalidArgumentError, match="on a server"):
            paged.step(plan, pages[0], *tensors)
