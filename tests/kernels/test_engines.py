"""The library as engines use it: on their own memory, in CUDA graphs, and compiled."""

import functools

import numpy as np
import pytest
import torch

from paged_engine import poison
from winnow import Selection, paged

BUDGET = 256
SCALES = torch.linspace(0.5, 2, 128).view(2, 64)
LAYER = {"kv_heads": 2, "head_dim": 64, "dtype": torch.bfloat16, "channel_scales": SCALES}
Q_HEADS = 8


def normal(device, tokens, heads):
    return torch.randn(tokens, heads, 64).to(device, torch.bfloat16)


def new_tokens(device, tokens):
    return [normal(device, tokens, heads) for heads in (Q_HEADS, 2, 2)]


def in_one_buffer(count, device):
    """As vLLM has it: a key and its value side by side, and the sketches in the same allocation."""
    kv_bytes, sketch_bytes = 64 * 2 * 64 * 2, paged.sketch_bytes(64)
    memory = torch.full((count, 2, kv_bytes + sketch_bytes), 255, dtype=torch.uint8, device=device)
    kv = memory[..., :kv_bytes].view(torch.bfloat16).unflatten(2, (64, 128))
    return paged.Pages(*kv.split(64, 3), memory[..., kv_bytes:], channel_scales=SCALES)


def token_major(count, device):
    kv = torch.full((count, 2, 64, 2, 64), torch.nan, dtype=torch.bfloat16, device=device)
    sketches = torch.zeros(2, count, paged.sketch_bytes(64), dtype=torch.uint8, device=device)
    return paged.Pages(
        *kv.transpose(2, 3).unbind(1), sketches.transpose(0, 1), channel_scales=SCALES
    )


def allocated(count, device):
    return poison(paged.allocate(count, device=device, **LAYER))


def forward(method, pages, table, lengths, starts, prompts, q, k, v):
    """It uses every call."""
    selection = Selection(BUDGET, method=method)
    plan = paged.plan(
        pages, table, lengths, starts, q_heads=Q_HEADS, selection=selection, prompts=prompts
    )
    first, lse = paged.step(plan, pages, q, k, v, layer=1, return_lse=True)
    paged.copy(pages, table[:1, 0], table[:1, -1])
    paged.append(plan, pages, k, v)
    return first, lse, paged.attend(plan, pages, q + first, soft_cap=20.0)


def passes(device):
    """Two prompts, and then decoding and speculation."""
    torch.manual_seed(0)
    table = torch.randperm(32).view(2, 16).to(device, torch.int32)
    lengths = np.zeros(2, int)
    for counts in [(700, 125), (1, 1), (4, 3), (1, 1)]:
        lengths += counts
        batch = lengths, [0, *np.cumsum(counts)], [count > 4 for count in counts]
        tensors = [torch.tensor(x, device=device) for x in batch]
        yield table, *tensors, *new_tokens(device, sum(counts))


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", [in_one_buffer, token_major])
def test_an_engines_own_layout(device, layout, method):
    plain, own = allocated(32, device), layout(32, device)
    for inputs in passes(device):
        actual, expected = forward(method, own, *inputs), forward(method, plain, *inputs)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("layout", [allocated, in_one_buffer])
def test_torch_compile_sees_no_break(device, layout, method):
    torch.compiler.reset()
    eager, traced = allocated(32, device), layout(32, device)
    compiled = torch.compile(forward, fullgraph=True)
    for inputs in passes(device):
        actual, expected = compiled(method, traced, *inputs), forward(method, eager, *inputs)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_plan_passes_between_compiled_and_eager_code(device):
    torch.compiler.reset()
    spec = LAYER | {
        "kv_heads": 1,
        "value_dim": 32,
        "value_in_key": True,
        "fp8": True,
        "channel_scales": SCALES[:1],
    }
    pages = paged.allocate(32, device=device, **spec)
    table, lengths, starts, _, q, k, _ = next(passes(device))
    make = functools.partial(paged.plan, pages, table, lengths, starts, q_heads=Q_HEADS)
    step = functools.partial(paged.step, pages=pages, q=q, k=k[:, :1], scale=0.1)
    compile_ = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    assert torch.equal(compile_(step)(make()), step(compile_(make)()))


def test_eager_calls_that_wait_in_a_queue_keep_their_own_arguments(device, method):
    if device == "cpu":
        pytest.skip("only CUDA has a queue")
    pages, (table, lengths, starts, _, *prompt) = allocated(32, device), next(passes(device))
    paged.append(paged.plan(pages, table, lengths, starts, q_heads=Q_HEADS), pages, *prompt[1:])
    options = {"q_heads": Q_HEADS, "selection": Selection(BUDGET, method=method)}
    plans = [paged.plan(pages, table, lengths, [0, n, 2 * n], **options) for n in range(1, 41)]
    calls = [(plan, pages, normal(device, 2 * n, Q_HEADS)) for n, plan in enumerate(plans, 1)]
    expected = [paged.attend(*call).cpu() for call in calls]

    streams, outputs = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for i, call in enumerate(calls):
        with torch.cuda.stream(streams[i % 2]):
            if i < 2:
                torch.cuda._sleep(10**8)
            outputs.append(paged.attend(*call))
    torch.cuda.synchronize()
    assert all(map(torch.equal, (x.cpu() for x in outputs), expected))


def schedule(rng, slots, steps):
    """Each step's lengths and new tokens. Sequences grow across page edges, leave, and join."""
    lengths = np.zeros(slots, int)
    for _ in range(steps):
        lengths[(rng.random(slots) < 0.01) | (lengths > 950)] = 0
        joins = (lengths == 0) & (rng.random(slots) < 0.3)
        prompts = joins | ((lengths > 0) & (lengths < 400))
        counts = np.where(prompts, rng.integers(30, 60, slots), rng.integers(0, 5, slots))
        counts *= prompts | (lengths > 0)
        lengths += counts
        yield lengths.copy(), [0, *np.cumsum(counts)], prompts


@pytest.mark.parametrize("plan_inside", [True, False])
def test_one_captured_graph_equals_eager_calls(device, plan_inside, method):
    if device == "cpu":
        pytest.skip("only CUDA has graphs")
    rng, slots, tokens = np.random.default_rng(0), 4, 240
    table = torch.zeros(slots, 16, dtype=torch.int32, device=device)
    lengths, starts = table.new_zeros(slots), table.new_zeros(slots + 1)
    prompts, inputs = (
        torch.zeros(slots, dtype=torch.bool, device=device),
        new_tokens(device, tokens),
    )
    eager, captured = ([allocated(64, device) for _ in range(2)] for _ in range(2))
    options = {
        "q_heads": Q_HEADS,
        "selection": Selection(BUDGET, method=method),
        "prompts": prompts,
    }
    make_plan = functools.partial(paged.plan, eager[0], table, lengths, starts, **options)

    def model(plan, layers):
        q, k, v = inputs
        for layer, pages in enumerate(layers):
            q = q + paged.step(plan, pages, q, k, v + layer, layer=layer)
        return q

    graph, outside = torch.cuda.CUDAGraph(), make_plan()
    with torch.cuda.graph(graph):
        output = model(make_plan() if plan_inside else outside, captured)

    left = longest = 0
    for new_lengths, new_starts, new_prompts in schedule(rng, slots, 300):
        for slot in np.flatnonzero(new_lengths == np.diff(new_starts)):
            left += int(lengths[slot]) > 0
            table[slot] = torch.from_numpy(16 * slot + rng.permutation(16))
        for x, new in [(lengths, new_lengths), (starts, new_starts), (prompts, new_prompts)]:
            x.copy_(torch.tensor(new))
        for x in inputs:
            x.normal_()
        assert make_plan(out=outside) is outside
        graph.replay()
        assert torch.equal(output, model(make_plan(), eager))
        longest = max(longest, *new_lengths)
    assert left > 5
    assert longest > 2 * BUDGET
