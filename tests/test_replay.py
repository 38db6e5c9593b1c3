"""A real model's q, k and v, replayed through the Python client."""

import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import oracle
import winnow
from harness import Rig, assert_close

TRANSPORTS = ["grpc"]

pytestmark = pytest.mark.model

LAYERS = 30
QUERIES = 128
SELECTION = winnow.Selection(budget=512)


@pytest.fixture(scope="session")
def layers(pytestconfig, tmp_path_factory):
    path = pytestconfig.getoption("--capture_file")
    if path is None:
        path = tmp_path_factory.mktemp("capture") / "attention.safetensors"
        command = [sys.executable, "-m", "winnow.cli", "capture", path, f"--queries={QUERIES}"]
        subprocess.run(command, check=True)
    tensors = load_file(path)
    numbers = sorted({int(name.split(".")[0]) for name in tensors})
    return [[tensors[f"{n}.{name}"] for name in ("q", "k", "v", "output")] for n in numbers]


def kept_mass(q, k, blocks):
    """Per query head: the mass in the blocks read, and in as many of the best for its group."""
    q = oracle.wide(q).reshape(k.shape[1], -1, k.shape[2])
    logits = q @ oracle.wide(k).transpose(1, 2, 0) / k.shape[2] ** 0.5
    shares = np.exp(logits - oracle.log_sum_exp(logits, 2)[..., None])
    masses = np.add.reduceat(shares, np.arange(0, len(k), 16), axis=2)
    best = np.argsort(-masses.sum(1), axis=1)[:, : blocks.shape[1]]
    read, possible = (np.take_along_axis(masses, b[:, None], 2).sum(2) for b in (blocks, best))
    return read, possible


def test_replay(client, layers):
    masses = []
    for q, k, v, output in layers:
        q, output, prompt = q[-QUERIES:], output[-QUERIES:], len(k) - QUERIES
        assert len(k) == 8192
        rig = Rig(client, kv_heads=k.shape[1], group=q.shape[1] // k.shape[1], head_dim=k.shape[2])
        sequence = rig.sequence()
        rig.append(sequence, k[:prompt], v[:prompt])

        with sequence.fork() as fork:
            dense = rig.cache.step(
                fork, 0, q, k[prompt:], v[prompt:], lengths=QUERIES, selection=winnow.DENSE
            )
        assert_close(dense.output, oracle.wide(output), 1e-5)

        rig.append(sequence, k[prompt:], v[prompt:])
        for row in range(3, QUERIES, 8):
            sparse = rig.attend(
                [sequence], q[row : row + 1], selection=SELECTION, positions=[prompt + row]
            )
            masses.append(kept_mass(q[row], k[: prompt + row + 1], sparse.blocks[0]))
        sequence.release()

    read, possible = np.mean(masses, axis=(0, 2, 3))
    print(f"{len(layers)} layers: read {read:.4f} of the mass; the best blocks hold {possible:.4f}")
    if len(layers) == LAYERS:  # The target is an average over the model. Some layers are harder.
        assert read / possible >= 0.95
