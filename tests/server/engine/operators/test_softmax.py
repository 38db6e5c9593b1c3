import math
from functools import partial

import pytest
import torch

import operator_oracle as oracle
from operator_harness import check, choices, each_dtype, normal

TRANSPORTS = ["lane"]
each_form = pytest.mark.parametrize(
    "form", [{}, {"log": True}, {"causal": True}, {"causal": True, "log": True}], ids="-".join
)


def check_softmax(ops, x, form):
    check(partial(ops.softmax, **form), partial(oracle.softmax, **form), x)


@pytest.mark.sanitize
@each_dtype
@each_form
def test_rows_of_every_width(ops, dtype, form):
    for shape in [
        (2, 37, 8),
        (3, 21, 15),
        (70, 40),
        (2, 9, 768),
        (5, 1032),
        (3, 12288),
        (2, 40001),
    ]:
        check_softmax(ops, normal(dtype, *shape), form)


@each_form
def test_many_rows_and_the_widest_that_fit_in_registers(ops, form):
    check_softmax(ops, normal(torch.float32, 2, 1031, 1036), form)
    check_softmax(ops, normal(torch.bfloat16, 3, 32768), form)


@each_dtype
@each_form
@pytest.mark.parametrize("width", [15, 64])
@pytest.mark.parametrize("shape", [(20,), (), (1, 1, 20), (2, 3, 20)], ids=str)
def test_a_mask_is_added_and_may_hide_whole_rows(ops, dtype, form, width, shape):
    mask = normal(dtype, *shape, width, salt="mask")
    mask[choices(0, 4, *mask.shape) == 0] = -math.inf
    if shape:
        mask[..., 5, :] = -math.inf
    y, (gradient, _) = check(
        lambda x, mask: ops.softmax(x, mask=mask, **form),
        lambda x, mask: oracle.softmax(x, mask=mask, **form),
        normal(dtype, 2, 3, 20, width),
        mask,
    )
    hidden = mask.isinf().expand_as(y)
    assert (y[hidden] == (-math.inf if "log" in form else 0)).all()
    assert not gradient[hidden].any()


def test_a_mask_may_be_wider_than_x(ops):
    x, mask = normal(torch.float16, 4, 64), -1e9 * choices(0, 2, 64).float()
    assert torch.equal(ops.softmax(x, mask=mask) == 0, (mask < 0).expand(4, 64))


@each_dtype
@pytest.mark.parametrize("width", [3, 8])
def test_special_values_stay_where_they_are(ops, dtype, width):
    x = torch.full((4, width), math.nan, dtype=dtype)
    x[0, 0], x[1, :2], x[3] = 60_000, -60_000, -math.inf
    y = ops.softmax(x, causal=True)
    assert y[[0, 1, 3], :3].tolist() == [[1, 0, 0], [0.5, 0.5, 0], [0, 0, 0]]
    assert y[2, :3].isnan().all()
    assert not y[:, 3:].any()
    grad = torch.where(y == 0, math.nan, 1).to(dtype)
    assert not ops.softmax_backward(y, grad)[[0, 1, 3]].any()


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (1,), (5, 1)], ids=str)
def test_next_to_nothing(ops, shape):
    assert torch.equal(ops.softmax(normal(torch.float32, *shape)), torch.ones(shape))
