"""Holds an operator, and its gradients under a random upstream one, against the oracle."""

import zlib

import pytest
import torch

from harness import TOLERANCE

TOLERANCES = {getattr(torch, name): x for name, x in (TOLERANCE | {"float64": 1e-13}).items()}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def seeded(*key):
    return torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))


def normal(dtype, *shape, salt=0):
    return torch.randn(shape, dtype=torch.float64, generator=seeded(shape, salt)).to(dtype)


def choices(low, high, *shape):
    return torch.randint(low, high, shape, generator=seeded(low, high, shape))


def assert_close(actual, expected, dtype, slack=1):
    """In relative error over the whole array. Infinities must be the same."""
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    finite = expected.isfinite()
    assert torch.equal(actual.double()[~finite], expected[~finite])
    error = (actual.double() - expected)[finite].norm()
    assert error <= slack * TOLERANCES[dtype] * expected[finite].norm()


def check(operator, formula, *values):
    """Both take the values, and return one tensor. Returns Winnow's, and its gradients."""
    own = [x.detach().requires_grad_() for x in values]
    wide = [x.detach().double().requires_grad_() for x in values]
    actual, expected = operator(*own), formula(*wide)
    assert_close(actual, expected, values[0].dtype)
    grad = normal(actual.dtype, *actual.shape, salt="grad")
    gradients = torch.autograd.grad(actual, own, grad)
    for x, one, other in zip(
        values, gradients, torch.autograd.grad(expected, wide, grad.double()), strict=True
    ):
        assert_close(one.to(values[0].dtype), other, values[0].dtype, slack=2)
        assert one.dtype == x.dtype
    return actual.detach(), gradients
