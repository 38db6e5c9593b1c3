import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import operator_oracle as oracle
from operator_harness import assert_close, check, choices, each_dtype, normal
from winnow import FailedPreconditionError, InvalidArgumentError

TRANSPORTS = ["lane"]
BLOCKS = [(16, 16), (32, 32), (64, 64), (128, 128), (16, 64), (128, 32)]


def make(ops, dtype=torch.float32, block=(16, 32)):
    """With an empty row and an empty column of blocks, and a full one of each."""
    mask = choices(0, 2, 5, 6)
    mask[1], mask[:, 1] = 1, 1
    mask[2], mask[:, 4] = 0, 0
    values = normal(dtype, int(mask.sum()), *block)
    return ops.block_sparse.from_mask(mask, values), values, mask.nonzero()


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("transpose", [True, False])
def test_products_and_their_gradients(ops, dtype, block, transpose):
    w, values, positions = make(ops, dtype, block)

    def formula(x, values):
        dense = oracle.block_matrix(values, positions, w.shape)
        return x @ (dense.T if transpose else dense)

    for leading in [(), (2, 4), (9,), (3, 91)]:
        x = normal(dtype, w.shape[transpose], *leading).movedim(0, -1)
        y, _ = check(lambda x, values: w.matmul(x, transpose, values=values), formula, x, values)
        assert torch.equal(w.matmul(x, transpose), y)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("block", "shape"), [((32, 32), (21, 37)), ((128, 64), (5, 3)), ((32, 64), (13, 25))], ids=str
)
def test_many_short_rows(ops, dtype, block, shape):
    mask = choices(0, 4, *shape) == 0
    mask[1], mask[2] = True, False
    values = normal(dtype, int(mask.sum()), *block)
    w = ops.block_sparse.from_mask(mask, values)
    x = normal(dtype, 4096 + 70, w.shape[1])
    dense = oracle.block_matrix(values.double(), mask.nonzero(), w.shape)
    assert_close(w.matmul(x, True), x.double() @ dense.T, dtype)


@each_dtype
def test_sampled_product(ops, dtype):
    w, _, positions = make(ops, dtype)
    a, b = normal(dtype, 7, 100, 80), normal(dtype, 7, 100, 192)

    def formula(a, b):
        grid = (a.flatten(0, 1).T @ b.flatten(0, 1)).view(5, 16, 6, 32).transpose(1, 2)
        return grid[tuple(positions.T)]

    blocks, _ = check(w.sampled_product, formula, a, b)
    assert w.sampled_product(a, b, overwrite=True) is None
    assert torch.equal(w.values(), blocks)


def test_float32_is_not_rounded_to_tf32(ops):
    w = ops.block_sparse.from_dense(torch.eye(32))
    x = 1 + torch.arange(40 * 32).view(40, 32) * 2.0**-23
    assert torch.equal(w.matmul(x), x)
    assert torch.equal(w.sampled_product(torch.eye(32), x[:32])[0], x[:32])


@pytest.mark.parametrize("rows", [1, 300])
def test_a_nan_reaches_only_the_blocks_that_read_it(ops, rows):
    w = ops.block_sparse.from_dense(torch.ones(32, 32).half(), 16, [(0, 0), (1, 1)])
    x = torch.ones(rows, 32).half()
    x[0, 20] = math.nan
    y = w.matmul(x)
    assert y[0, 16:].isnan().all()
    assert (y == 16).sum() == y.numel() - 16


def test_no_rows_and_no_blocks(ops):
    w, _, _ = make(ops)
    assert w.matmul(torch.zeros(0, 192)).shape == (0, 80)
    assert not w.sampled_product(torch.zeros(0, 80), torch.zeros(0, 192)).any()
    empty = ops.block_sparse.zeros((32, 64), 32, [])
    assert (empty.slots, empty.block_norm().shape, empty.prune(1).shape) == (0, (0,), (0,))
    for rows in (1, 20):
        assert np.array_equal(empty.matmul(np.ones((rows, 64), "f")), np.zeros((rows, 32)))


@each_dtype
def test_from_dense_and_back(ops, dtype):
    dense = normal(dtype, 96, 64).T
    assert torch.equal(ops.block_sparse.from_dense(dense, (16, 32)).to_dense(), dense)
    w = ops.block_sparse.from_dense(ops.store(dense), 32, [(1, 2), (0, 1), (1, 0)])
    assert (w.shape, w.block, w.dtype, w.slots) == ((64, 96), (32, 32), str(dtype)[6:], 3)
    assert torch.equal(
        w.values(), torch.stack([dense[:32, 32:64], dense[32:, :32], dense[32:, 64:]])
    )
    assert_close(w.block_norm(), w.values().double().norm(dim=(1, 2)), max_dtype(dtype))
    w.set_values(-w.values())
    assert torch.equal(w.to_dense()[32:, :32], -dense[32:, :32])


def max_dtype(dtype):
    return torch.promote_types(dtype, torch.float32)


def test_zeros_and_random(ops):
    assert not ops.block_sparse.zeros((64, 64), dtype=np.float16).to_dense().any()
    a, b, c = (ops.block_sparse.random((256, 512), 32, 40, seed=seed) for seed in (1, 1, 2))
    assert a.index().mask.sum() == 40
    assert np.array_equal(a.to_dense(), b.to_dense())
    assert not np.array_equal(a.index().mask, c.index().mask)
    assert (a.values().mean(), a.values().std()) == pytest.approx((0, 1), abs=0.02)
    assert ops.block_sparse.zeros((2**24, 2**24), 128, 3).slots == 3


def test_the_indices_follow_slots_that_move(ops):
    w = ops.block_sparse.random((48, 48), 16, [(0, 0), (0, 2), (2, 1)])
    values = w.values()
    w.block_replace([(1, 2, 0), (0, 0, 2)])
    index = {name: x.tolist() for name, x in vars(w.index()).items()}
    assert index == {
        "positions": [[1, 2], [0, 2], [0, 0]],
        "mask": [[True, False, True], [False, False, True], [False, False, False]],
        "row_offsets": [0, 2, 3, 3],
        "row_pairs": [[0, 2], [2, 1], [2, 0]],
        "column_offsets": [0, 1, 1, 3],
        "column_pairs": [[0, 2], [0, 1], [1, 0]],
    }
    assert np.array_equal(w.values(), values)
    assert np.array_equal(w.to_dense()[16:32, 32:], values[0])
    assert np.array_equal(w.matmul(np.eye(48, dtype="f"), transpose=False), w.to_dense())

    with pytest.raises(InvalidArgumentError, match=r"position \(0, 2\) would have slots 1 and 2"):
        w.block_replace([(2, 2, 0), (0, 2, 2)])
    assert w.index().positions.tolist() == index["positions"]


@each_dtype
def test_prune_moves_the_weakest_to_free_positions(ops, dtype):
    w, values, positions = make(ops, dtype)
    values[3] = 0
    w.set_values(values)
    stayed = w.prune(0.3, seed=4)
    weakest = values.double().norm(dim=(1, 2)).argsort()[: int(w.slots * 0.3)]
    assert (~stayed).nonzero()[:, 0].tolist() == sorted(weakest.tolist())
    now = w.index().positions
    assert torch.equal(now[stayed], positions[stayed].int())
    assert not {*map(tuple, now[~stayed].tolist())} & {*map(tuple, positions.tolist())}
    assert torch.equal(w.values()[stayed], values[stayed])
    assert w.values()[~stayed].all()


def test_prune_needs_free_positions(ops):
    w = ops.block_sparse.random((64, 64), 16, 12)
    before = w.to_dense()
    with pytest.raises(FailedPreconditionError, match="moves 6 blocks, and only 4 positions are"):
        w.prune(0.5)
    assert np.array_equal(w.to_dense(), before)
    assert (w.prune(0.4).sum(), w.index().mask[before[::16, ::16] == 0].all()) == (8, True)


def test_changes_from_several_threads_all_land(ops):
    w = ops.block_sparse.random((128, 512), 16, [(row, 0) for row in range(8)])

    def walk(slot):
        for column in range(1, 12):
            w.block_replace([(slot, column, slot)])
            assert w.matmul(np.ones(512, "f")).all()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(walk, range(8)))
    assert w.index().positions.tolist() == [[row, 11] for row in range(8)]


def test_a_gradient_is_refused_once_the_matrix_has_changed(ops):
    w, _, _ = make(ops)
    y = w.matmul(torch.ones(192, requires_grad=True))
    w.prune(0.2)
    with pytest.raises(FailedPreconditionError, match="changed since the forward pass"):
        y.sum().backward()
