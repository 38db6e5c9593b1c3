"""Each error names what is wrong, and none reaches a kernel."""

import numpy as np
import pytest

from winnow import InvalidArgumentError

TRANSPORTS = ["grpc"]
X = np.zeros((2, 4, 8), np.float32)
PICKS = np.zeros((2, 4, 3), np.int32)
GROUPS = PICKS[..., 0]
HEADS = [X[None]] * 3
OFFSETS, COLUMNS = np.tile(np.arange(5), (1, 2, 1)), np.zeros((1, 2, 6), int)
ROW = np.zeros(64, np.float32)


def but(array, index, value):
    array = array.astype(np.int64)
    array[index] = value
    return array


CALLS = [
    ("top_k", (X[0, 0], [0, 9], 1), r"offsets\[1\] is 9, and must be from 0 to 8"),
    ("top_k", (X[0, 0], [0, 5, 3], 1), r"offsets\[2\] is 3, and must be at least .* 5"),
    ("top_k", (X[0, 0], [0, 2**63 - 1], 1), r"offsets\[1\] is 9223372036854775807"),
    ("top_k", (X[0, 0], [], 1), "the length of offsets is 0"),
    ("top_k", (X[0, 0], [0, 8], -1), "k is -1, and must be at least 0"),
    ("top_k", (X[0, 0], [0, 8], [1, 2]), r"k has shape \[2\], and must be \[segments\] = \[1\]"),
    ("top_k", (X[0], [0, 8], 1), r"scores has shape \[4, 8\]"),
    ("top_k", (PICKS[0, 0], [0, 3], 1), "scores has dtype int32"),
    ("block_means", (X[None], [0, 1]), r"block_table\[1\] is 1, and must be from 0 to 0"),
    ("block_means", (X, [0]), r"keys has shape \[2, 4, 8\]"),
    ("block_means", (X[None], [0.5]), "block_table has dtype float64"),
    ("sparse_dot_product", (X, X, but(PICKS, (0, 1, 0), -1)), r"topk\[0, 1, 0\] is -1"),
    ("sparse_dot_product", (X, X, but(PICKS, (1, 3, 2), 2**32)), r"topk\[1, 3, 2\] is 4294967296"),
    ("sparse_dot_product", (X, X[:, :0], PICKS), r"topk\[0, 0, 0\] is 0"),
    ("sparse_dot_product", (X, X[..., :4], PICKS), r"k has shape \[2, 4, 4\]"),
    ("sparse_dot_product", (X, X.astype("e"), PICKS), "k has dtype float16, and must be float32"),
    ("sparse_dot_product", (X, X, PICKS[:1]), r"topk has shape \[1, 4, 3\]"),
    ("sparse_dot_product", (X[0, 0], X, PICKS), r"q has shape \[8\]"),
    ("sparse_dot_product", (X, None, PICKS), "k is None"),
    ("sparse_dot_product", (X, X, None), "a pattern must have just one of these"),
    ("sparse_dot_product_backward", (X, X, PICKS, X), r"grad has shape .* = \[2, 4, 3\]"),
    ("clustered_sparse_dot_product", (X, X, PICKS + 4, GROUPS), r"is 4, and must be from 0 to 3"),
    ("clustered_sparse_dot_product", (X, X, PICKS, GROUPS[:, 1:]), r"groups has shape \[2, 3\]"),
    ("sparse_weighted_average", (X, X, PICKS), r"weights has shape \[2, 4, 8\]"),
    ("sparse_weighted_average_backward", (X[..., :3], X, PICKS, X[0]), r"grad has shape \[4, 8\]"),
    ("cluster_queries", (X, [4, 5], 2), r"lengths\[1\] is 5, and must be from 0 to 4"),
    ("cluster_queries", (X, [4], 2), r"lengths has shape \[1\]"),
    ("cluster_queries", (X, None, 0), "clusters is 0"),
    ("cluster_queries", (X, None, 2**62), "clusters is 4611686018427387904"),
    ("cluster_queries", (X, None, 2, 1001), "iterations is 1001, and must be from 0 to 1000"),
    ("cluster_queries", (X, None, 2, 1, 65), "bits is 65, and must be from 1 to 64"),
    ("cluster_queries", (X, None, 2, 1, 8, 0.5), "seed is 0.5"),
    ("aggregate", (X, GROUPS, X[0, 0]), r"factors has shape \[8\]"),
    ("aggregate", (X, PICKS, X[:, 0]), r"groups has shape \[2, 4, 3\]"),
    ("broadcast", (X, GROUPS, X[:, 0]), r"factors has shape \[2, 8\]"),
    ("softmax", (np.float32(1),), r"x has shape \[\]"),
    ("softmax", (ROW, True), r"x has shape \[64\], and must be \[..., rows, columns\]"),
    ("softmax", (X, False, False, X[:, 0]), r"mask has shape \[2, 8\], .* = \[4, 8\]"),
    ("softmax", (X, False, False, X[0] == 0), "mask has dtype bool"),
    ("softmax_backward", (X, X[0]), r"grad has shape \[4, 8\]"),
    ("sparse_attention", (X, X, X, OFFSETS, COLUMNS), r"q has shape \[2, 4, 8\]"),
    ("sparse_attention", (*HEADS[:2], X[None, :, 1:], OFFSETS, COLUMNS), "v has shape"),
    ("sparse_attention", (*HEADS, OFFSETS[..., 1:], COLUMNS), r"offsets has shape \[1, 2, 4\]"),
    ("sparse_attention", (*HEADS, OFFSETS), "columns is missing"),
    ("sparse_attention", (*HEADS, OFFSETS - 1, COLUMNS), r"offsets\[0, 0, 0\] is -1"),
    ("sparse_attention", (*HEADS, but(OFFSETS, (0, 1, 4), 7), COLUMNS), r"is 7, .* from 0 to 6"),
    ("sparse_attention", (*HEADS, but(OFFSETS, (0, 1, 3), 1), COLUMNS), r"offsets\[0, 1, 3\] is 1"),
    ("sparse_attention", (*HEADS, OFFSETS, but(COLUMNS, (0, 1, 3), 4)), r"columns\[0, 1, 3\] is 4"),
    ("sparse_attention", (*HEADS, OFFSETS, COLUMNS, GROUPS), "key_padding_mask has shape"),
    ("sparse_attention", (*HEADS, OFFSETS, COLUMNS, None, ["a"]), "attn_mask has dtype <U1"),
    ("store", (np.ones(2, complex),), "array has dtype complex128"),
    ("block_sparse.zeros", ((64, 64), 8), "block_height is 8, and must be 16, 32, 64 or 128"),
    ("block_sparse.zeros", ((64, 40),), "width is 40, and must be a multiple of block_width"),
    ("block_sparse.zeros", ((64,),), r"shape is \[64\], and must have two sizes"),
    ("block_sparse.zeros", ((64, 64), 32, 5), "count is 5, and must be from 0 to 4"),
    ("block_sparse.zeros", ((64, 64), 32, [(0, 2)]), r"positions\[0, 1\] is 2, .* from 0 to 1"),
    ("block_sparse.zeros", ((64, 64), 32, [(1, 0)] * 2), r"position \(1, 0\) would have slots"),
    ("block_sparse.from_mask", ([[1, 1]], np.ones((1, 16, 16))), r"values has shape \[1, 16, 16\]"),
    ("w.matmul", (ROW[:32],), r"x has shape \[32\], and must be \[..., width\] = \[64\]"),
    ("w.matmul", (ROW.astype("d"),), "x has dtype float64, and must be float32"),
    ("w.sampled_product", (ROW[:32], ROW[None]), r"b has shape \[1, 64\]"),
    ("w.set_values", (X,), r"values has shape \[2, 4, 8\]"),
    ("w.block_replace", ([(0, 0, 2)],), r"moves\[0, 2\] is 2, and must be from 0 to 1"),
    ("w.block_replace", ([(1, 0, 0)],), r"moves\[0, 0\] is 1, and must be from 0 to 0"),
    ("w.block_replace", ([(0, 0, 0), (0, 1, 0)],), r"moves\[1, 2\] is slot 0 again"),
    ("w.prune", (float("nan"),), "ratio is nan, and must be from 0 to 1"),
]


@pytest.mark.parametrize(("operator", "arguments", "message"), CALLS)
def test_bad_arguments(ops, operator, arguments, message):
    owner, _, name = operator.rpartition(".")
    owners = {"": ops, "block_sparse": ops.block_sparse, "w": ops.block_sparse.zeros((32, 64))}
    with pytest.raises(InvalidArgumentError, match=message):
        getattr(owners[owner], name)(*arguments)


def test_stored_things_are_checked_too(ops):
    with pytest.raises(InvalidArgumentError, match=r"topk\[0, 0, 0\] is 4"):
        ops.sparse_dot_product(X, X, ops.store(PICKS + 4))
    with pytest.raises(
        InvalidArgumentError, match=r"pattern has shape \[2, 4, 5\], .* \[2, 4, 4\]"
    ):
        ops.sparse_dot_product(X, X, ops.pattern(topk=PICKS, keys=5))
    with pytest.raises(InvalidArgumentError, match="takes the place of both topk and groups"):
        ops.sparse_dot_product(X, X, ops.pattern(topk=PICKS, keys=4), groups=GROUPS)
    with pytest.raises(InvalidArgumentError, match="the number of keys is -1"):
        ops.pattern(topk=PICKS, keys=-1)
    with pytest.raises(
        InvalidArgumentError, match=r"shape is \[7, -1\], and must have 64 elements"
    ):
        ops.store(X).reshape(7, -1)
    with ops.store(X) as stored, pytest.raises(InvalidArgumentError, match="not a matrix's"):
        ops.block_sparse.adopt(stored.handle)
