import math

import pytest
import torch

import operator_oracle as oracle
from operator_harness import assert_close, check, choices, each_dtype, normal

TRANSPORTS = ["lane"]
QUERIES, KEYS = 21, 30


def pattern():
    """Rows that are empty, unsorted, with repeats and longer than any dim, and an unused tail."""
    counts = choices(0, 12, 2, 3, QUERIES)
    counts[..., 0], counts[..., 7], counts[1, 1] = 0, 150, 0
    offsets = torch.cat([torch.zeros(2, 3, 1, dtype=int), counts.cumsum(2)], 2)
    columns = choices(0, KEYS, 2, 3, 400)
    columns[torch.arange(400) >= offsets[..., -1:]] = -77
    return offsets, columns.int()


def inputs(dtype, dim, value_dim):
    shapes = [(QUERIES, dim), (KEYS, dim), (KEYS, value_dim)]
    return [normal(dtype, 2, 3, *shape, salt=i) for i, shape in enumerate(shapes)]


def check_attention(ops, values, **masks):
    return check(
        lambda *x: ops.sparse_attention(*x, *pattern(), **masks).output,
        lambda *x: oracle.sparse_attention(*x, *pattern(), **masks)[0],
        *values,
    )


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize(
    "dims", [(1, 1), (4, 4), (15, 15), (64, 64), (24, 128), (256, 200), (2048, 2048)], ids=str
)
def test_attention_and_its_gradients(ops, dtype, dims):
    output, (grad_q, _, _) = check_attention(ops, inputs(dtype, *dims))
    assert not output[:, :, 0].any()
    assert not grad_q[1, 1].any()


@each_dtype
@pytest.mark.parametrize("dim", [15, 16])
@pytest.mark.parametrize("names", ["padding", "pairs", "padding and pairs"])
def test_masks(ops, dtype, dim, names):
    masks = {}
    if "padding" in names:
        masks["key_padding_mask"] = -2.5 * choices(0, 3, 2, KEYS)
    if "pairs" in names:
        masks["attn_mask"] = choices(0, 3, QUERIES, KEYS) > 0
        masks["attn_mask"][7] = False
    values = inputs(dtype, dim, dim)
    output, (grad_q, _, _) = check_attention(ops, values, **masks)
    assert output[:, :, 7].any() == grad_q[:, :, 7].any() == ("pairs" not in names)

    stored = {name: ops.store(mask) for name, mask in masks.items()}
    assert torch.equal(ops.sparse_attention(*values, *pattern(), **stored).output, output)

    result = ops.sparse_attention(
        *values, *pattern(), **masks, return_scores=True, return_probabilities=True
    )
    expected = oracle.sparse_attention(*(x.double() for x in values), *pattern(), **masks)
    for one, other in zip(vars(result).values(), expected, strict=True):
        assert_close(one, other, dtype)
        assert not one[other == 0].any()
        if dtype.itemsize > 2:
            torch.testing.assert_close(one.double(), other, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dim", [15, 16])
def test_what_padding_holds_has_no_effect(ops, dim):
    q, k, v = inputs(torch.float32, dim, dim)
    padding = (torch.arange(KEYS) % 3 > 0).expand(2, -1)
    results = []
    for filler in (0, math.nan):
        k[:, :, ::3] = v[:, :, ::3] = filler
        arguments = q, k, v, *pattern(), padding
        output = ops.sparse_attention(*arguments).output
        results.append([output, *ops.sparse_attention_backward(*arguments, grad=q)])
    assert all(map(torch.equal, *results))


def test_logits_of_any_size(ops):
    q, k, v = inputs(torch.float64, 16, 16)
    assert_close(
        ops.sparse_attention(1e3 * q, k, v, *pattern()).output,
        oracle.sparse_attention(1e3 * q, k, v, *pattern())[0],
        torch.float64,
        slack=1e3,
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dims", [(64, 64), (8, 40), (128, 96)], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_long_sorted_patterns(ops, dtype, dims, masked):
    """Keys that are spread, bunched, far apart, repeated or absent, with ever larger logits."""
    queries, keys = 300, 2100
    counts = (choices(0, 50, 2, 2, queries, keys) == 0).long()
    counts[:, :, 5, 700:1100], counts[:, :, 9], counts[1, 0, 256:], counts[1, 1, :, :900] = (
        2,
        0,
        0,
        0,
    )
    counts[:, :, 17, 1:-1] = 0
    counts[:, :, 17, -1] = 1
    offsets = torch.nn.functional.pad(counts.sum(3).cumsum(2), (1, 0))
    lists = [
        torch.arange(keys).repeat(queries).repeat_interleave(x.flatten())
        for x in counts.flatten(0, 1)
    ]
    columns = torch.nn.utils.rnn.pad_sequence(lists, batch_first=True).view(2, 2, -1)
    q, k, v = (
        normal(dtype, 2, 2, *shape, salt=i)
        for i, shape in enumerate([(queries, dims[0]), (keys, dims[0]), (keys, dims[1])])
    )
    k[0] *= torch.linspace(0.1, 12, keys)[:, None]
    masks = [choices(0, 3, 2, keys) > 0, choices(0, 3, queries, keys) > 0] if masked else []
    if masked:
        counts = counts * masks[0][:, None, None] * masks[1]
    logits = q.double() @ k.double().mT / math.sqrt(dims[0])
    expected = oracle.softmax(logits, mask=counts.double().log()) @ v.double()
    if masked:
        k, v = (x.masked_fill(~masks[0][:, None, :, None], math.nan) for x in (k, v))
    assert_close(ops.sparse_attention(q, k, v, offsets, columns, *masks).output, expected, dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dims", [(64, 64), (8, 40), (128, 96)], ids=str)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("exception", [False, True])
def test_queries_that_share_their_keys(ops, dtype, dims, masked, exception):
    """In runs of 64, of which the last is cut and one has no keys. One query may differ."""
    queries, keys = 150, 500
    kept = choices(0, 3, 2, 2, 3, keys) == 0
    kept[0, 1, 1], kept[1, 0, 0] = False, torch.arange(keys) // 64 == 2
    kept = kept.repeat_interleave(64, 2)[:, :, :queries].clone()
    kept[1, 1, -1, 7] ^= exception
    offsets = torch.nn.functional.pad(kept.sum(3).cumsum(2), (1, 0))
    lists = [keys - 1 - x.flip(1).nonzero()[:, 1] for x in kept.flatten(0, 1)]
    columns = torch.nn.utils.rnn.pad_sequence(lists, batch_first=True).view(2, 2, -1)
    shapes = [(queries, dims[0]), (keys, dims[0]), (keys, dims[1])]
    q, k, v = (normal(dtype, 2, 2, *shape, salt=i) for i, shape in enumerate(shapes))
    k[0] *= torch.linspace(12, 0.1, keys)[:, None]
    masks = [choices(0, 3, 2, keys) > 0, choices(0, 3, queries, keys) > 0] if masked else []
    if masked:
        kept = kept & masks[0][:, None, None] & masks[1]
    logits = q.double() @ k.double().mT / math.sqrt(dims[0])
    expected = oracle.softmax(logits, mask=kept.double().log()) @ v.double()
    v[1].masked_fill_(~kept[1].any(1)[..., None], math.nan)
    assert_close(ops.sparse_attention(q, k, v, offsets, columns, *masks).output, expected, dtype)


@each_dtype
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_value_reaches_only_the_rows_that_name_it(ops, dtype, poison):
    q, k, v = (normal(dtype, 1, 1, 300, 64, salt=i) for i in range(3))
    offsets = (torch.arange(301) * 40).expand(1, 1, -1)
    columns = (torch.arange(300)[:, None] // 2 + torch.arange(40)).view(1, 1, -1)
    clean = ops.sparse_attention(q, k, v, offsets, columns).output
    v[0, 0, 77] = poison
    output = ops.sparse_attention(q, k, v, offsets, columns).output
    names_it = (columns.view(300, 40) == 77).any(1)
    assert not output[0, 0, names_it].isfinite().any()
    assert_close(output[0, 0, ~names_it], clean[0, 0, ~names_it].double(), dtype)


@each_dtype
def test_a_full_pattern_gives_dense_attention(ops, dtype):
    q, k, v = (normal(dtype, 1, 5, 300, 64, salt=i) for i in range(3))
    offsets, columns = torch.arange(301) * 300, torch.arange(300).repeat(300)
    result = ops.sparse_attention(q, k, v, offsets.expand(1, 5, -1), columns.expand(1, 5, -1))
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.double() for x in (q, k, v)))
    assert_close(result.output, expected, dtype)
    assert result.scores is result.probabilities is None
