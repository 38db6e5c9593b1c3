import numpy as np
import pytest
import safetensors.torch
import torch

import winnow
from harness import ROOT
from operator_harness import each_dtype, normal

TRANSPORTS = ["grpc"]
VERSION_1 = ROOT / "tests/fixtures/block_matrix_v1.safetensors"


@each_dtype
def test_a_saved_matrix_loads_exactly_with_its_slots(ops, dtype, tmp_path):
    w = ops.block_sparse.from_dense(normal(dtype, 64, 96), (16, 32), [(0, 1), (2, 2), (3, 0)])
    w.block_replace([(3, 2, 0)])
    path = tmp_path / "wé.safetensors"
    w.save(path)
    assert list(tmp_path.iterdir()) == [path]
    file = safetensors.torch.load_file(path)
    assert torch.equal(file["values"], w.values())
    assert file["positions"].tolist() == [[3, 2], [2, 2], [3, 0]]

    # Also as the library itself writes it, and with wider positions.
    other = tmp_path / "other"
    file["positions"] = file["positions"].long()
    safetensors.torch.save_file(file, other, {"winnow_block_matrix": "1", "note": 'a "b"'})
    for loaded in map(ops.block_sparse.load, [path, str(other)]):
        assert (loaded.shape, loaded.block, loaded.dtype) == (w.shape, w.block, w.dtype)
        assert loaded.index().positions.tolist() == file["positions"].tolist()
        assert np.array_equal(loaded.values().astype(float), w.values().double())


def test_version_1_loads(ops):
    expected = np.zeros((32, 48), np.float16)
    expected[16:, 32:], expected[:16, 16:32] = np.arange(512).reshape(2, 16, 16)
    assert np.array_equal(ops.block_sparse.load(VERSION_1).to_dense(), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: b"", "does not begin with a whole safetensors header"),
        (lambda x: x[:100], "does not begin with a whole safetensors header"),
        (lambda x: x[:-1], '"values" has shape .* within the 1055 bytes of data'),
        (lambda x: x.replace(b'"1"', b'"2"'), 'winnow_block_matrix is "2", and must be "1"'),
        (lambda x: x.replace(b"F16", b"F8_"), '"values" has dtype "F8_"'),
        (lambda x: x.replace(b"[2,16,16]", b"[2,16,-1]"), r"has shape \[2, 16, -1\]"),
        (lambda x: x.replace(b"[2,16,16]", b"[2,32, 8]"), "block_width is 8"),
        (lambda x: x.replace(b"positions", b"locations"), "must have shape .*, positions"),
    ],
)
def test_a_damaged_file_is_refused(ops, tmp_path, damage, message):
    (tmp_path / "w").write_bytes(damage(VERSION_1.read_bytes()))
    with pytest.raises(winnow.InvalidArgumentError, match=message):
        ops.block_sparse.load(tmp_path / "w")


def test_paths_that_cannot_be_used(ops, tmp_path):
    with pytest.raises(winnow.NotFoundError, match=r"cannot read .*/absent"):
        ops.block_sparse.load(tmp_path / "absent")
    (tmp_path / "folder").mkdir()
    with pytest.raises(winnow.WinnowError, match=r"cannot write .*/folder: Is a directory"):
        ops.block_sparse.zeros((32, 32)).save(tmp_path / "folder")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]
