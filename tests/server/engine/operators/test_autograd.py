"""PyTorch's own checks of the gradients, through a live server."""

import weakref

import pytest
import torch
from torch.autograd import gradcheck
from torch.utils.checkpoint import checkpoint

from operator_harness import choices, normal
from winnow import FailedPreconditionError, InvalidArgumentError

TRANSPORTS = ["lane"]
TOPK, GROUPS = choices(0, 5, 1, 2, 4, 3), choices(-1, 4, 1, 2, 4)
OFFSETS, COLUMNS = torch.tensor([0, 3, 3, 4, 9]).expand(1, 2, -1), choices(0, 5, 1, 2, 10)
MASK = choices(0, 4, 4, 5)
Q, K, W, FACTORS = (1, 2, 4, 2), (1, 2, 5, 2), (1, 2, 4, 3), (1, 2, 4)


def matrix(ops, like):
    dtype = "float64" if like.dtype is torch.float64 else "float32"
    return ops.block_sparse.random((16, 32), 16, [(0, 1)], dtype=dtype)


CASES = {
    "dot": (lambda ops, q, k: ops.sparse_dot_product(q, k, TOPK), Q, K),
    "clustered": (lambda ops, q, k: ops.clustered_sparse_dot_product(q, k, TOPK, GROUPS), Q, K),
    "average": (lambda ops, w, v: ops.sparse_weighted_average(w, v, TOPK), W, K),
    "grouped": (lambda ops, w, v: ops.sparse_weighted_average(w, v, TOPK, groups=GROUPS), W, K),
    "aggregate": (lambda ops, x, factors: ops.aggregate(x, GROUPS, factors), Q, FACTORS),
    "broadcast": (lambda ops, y, factors: ops.broadcast(y, GROUPS, factors), Q, FACTORS),
    "softmax": (lambda ops, x, mask: ops.softmax(x, causal=True, mask=mask), W, (4, 3)),
    "log_softmax": (lambda ops, x: ops.softmax(x, log=True), W),
    "attention": (
        lambda ops, *x: ops.sparse_attention(*x, OFFSETS, COLUMNS, attn_mask=MASK).output,
        *(Q, K, K),
    ),
    "matmul": (lambda ops, x, w: matrix(ops, x).matmul(x, values=w), (2, 32), (1, 16, 16)),
    "plain_matmul": (lambda ops, x: matrix(ops, x).matmul(x, transpose=False), (2, 16)),
    "sampled": (lambda ops, a, b: matrix(ops, a).sampled_product(a, b), (2, 16), (2, 32)),
    "top_k": (lambda ops, scores: ops.top_k(scores, [0, 4, 9], 3).values, (9,)),
    "block_means": (lambda ops, keys: ops.block_means(keys, [[2, 0], [2, 2]]), (3, 2, 1, 2)),
}


@pytest.mark.parametrize("name", CASES)
def test_gradcheck(ops, name):
    operator, *shapes = CASES[name]
    values = [normal(torch.float64, *x, salt=i).requires_grad_() for i, x in enumerate(shapes)]
    assert gradcheck(lambda *x: operator(ops, *x), values)


@pytest.mark.parametrize("name", CASES)
def test_autocasts_mix_of_dtypes(ops, name):
    operator, *shapes = CASES[name]
    dtypes = [torch.bfloat16, torch.float32, torch.bfloat16]
    mixed = [normal(dtypes[i], *x, salt=i).requires_grad_() for i, x in enumerate(shapes)]
    wide = [x.detach().float().requires_grad_() for x in mixed]
    expected = operator(ops, *wide)
    grad = normal(torch.float32, *expected.shape, salt="grad")
    with torch.autocast("cpu", torch.bfloat16):
        actual = operator(ops, *mixed)
        gradients = torch.autograd.grad((actual * grad).sum(), mixed)
    assert [x.dtype for x in gradients] == dtypes[: len(shapes)]
    references = expected, *torch.autograd.grad(expected, wide, grad)
    for one, other in zip((actual, *gradients), references, strict=True):
        assert (one - other)[other.isfinite()].norm() <= 0.03 * other[other.isfinite()].norm()


@pytest.mark.parametrize("name", CASES)
def test_inputs_are_freed_as_pytorchs_are(ops, name):
    operator, *shapes = CASES[name]
    leaves = [normal(torch.float64, *x, salt=i).requires_grad_() for i, x in enumerate(shapes)]
    storages = []

    def layer(*leaves):
        inputs = [2 * x for x in leaves]
        storages.extend(weakref.ref(x.untyped_storage()) for x in inputs)
        return operator(ops, *inputs).exp().sum()

    total = layer(*leaves)
    expected = torch.autograd.grad(total, leaves)
    total = total + checkpoint(layer, *leaves, use_reentrant=False)
    assert [one() for one in storages] == [None] * 2 * len(leaves)
    actual = torch.autograd.grad(checkpoint(layer, *leaves, use_reentrant=False), leaves)
    assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize("product", ["matmul", "matmul with values", "sampled"])
def test_a_matrix_that_anyone_changes_between_the_passes(ops, product):
    w = ops.block_sparse.random((32, 32), 16, 2, dtype="float32")
    x, values = (normal(torch.float32, *s).requires_grad_() for s in [(3, 32), (2, 16, 16)])
    if product == "sampled":
        total = w.sampled_product(x, x).sum()
    else:
        total = w.matmul(x, values=None if product == "matmul" else values).sum()
    (before,) = torch.autograd.grad(total, x, retain_graph=True)
    other = ops.block_sparse.adopt(w.handle)
    other.set_values(values.detach())
    if product != "matmul":
        assert torch.equal(torch.autograd.grad(total, x, retain_graph=True)[0], before)
        other.prune(0.5)
    with pytest.raises(FailedPreconditionError, match="changed since the forward pass"):
        total.backward()


def test_only_one_argument_need_be_pytorchs(ops):
    q, k = normal(torch.float32, *Q), normal(torch.float32, *K).requires_grad_()
    expected = ops.sparse_dot_product_backward(q, k, TOPK, torch.ones(W))[1]
    for other in (q.numpy(), ops.store(q.numpy())):
        (gradient,) = torch.autograd.grad(ops.sparse_dot_product(other, k, TOPK).sum(), k)
        assert torch.equal(gradient, expected)


def test_changes_between_the_passes_are_harmless_or_noticed(ops):
    q, k, topk = normal(torch.float32, *Q).requires_grad_(), normal(torch.float32, *K), TOPK.clone()
    total = ops.sparse_dot_product(q, k, topk).sum()
    (before,) = torch.autograd.grad(total, q, retain_graph=True)
    topk.zero_()
    assert torch.equal(torch.autograd.grad(total, q, retain_graph=True)[0], before)
    k.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_a_gradient_is_never_dropped_silently(ops):
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(InvalidArgumentError, match="autograd cannot follow"):
        ops.softmax(x, keep=True)
    with torch.no_grad():
        assert ops.softmax(x, keep=True).read().sum() == 1
