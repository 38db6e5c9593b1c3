"""A real model's q, k and v, replayed through the Python client and through the library."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import oracle
import winnow
from harness import Rig, assert_close
from winnow import paged

TRANSPORTS = ["grpc"]

pytestmark = pytest.mark.model

LAYERS = 30
QUERIES = 128
SELECTION = winnow.Selection(budget=512, method="blocks")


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
    """Per query head: the mass in the blocks read, and in as many of the best for its KV head."""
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
        rig = Rig(
            client, kv_heads=k.shape[1], heads_per_kv=q.shape[1] // k.shape[1], head_dim=k.shape[2]
        )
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


def test_the_library_gives_what_the_server_gives(client, layers, device, method):
    """On a GPU, the plan and all the layers' steps are one CUDA graph."""
    (length, kv_heads, head_dim), q_heads = layers[0][1].shape, layers[0][0].shape[1]
    prompt, spec = (
        length - QUERIES,
        {"kv_heads": kv_heads, "head_dim": head_dim, "dtype": "float32"},
    )
    selection = winnow.Selection(budget=512, method=method)
    listing = {"return_tokens" if method == "sample" else "return_blocks": True}
    scales = [paged.channel_scales(torch.tensor(q), torch.tensor(k)) for q, k, _, _ in layers]
    cache = client.cache("replay", layers=len(layers), channel_scales=scales, **spec)
    sequence = cache.create_sequence()
    pools = [paged.allocate(length // 64, device=device, channel_scales=a, **spec) for a in scales]
    table = torch.randperm(length // 64, device=device)[None]
    lengths, starts = torch.tensor([prompt], device=device), torch.tensor([0, 1], device=device)

    plan = paged.plan(pools[0], table, lengths, starts * prompt, q_heads=q_heads)
    for layer, (_, k, v, _) in enumerate(layers):
        cache.append(sequence, layer, k[:prompt], v[:prompt], lengths=prompt)
        paged.append(plan, pools[layer], *(torch.tensor(x[:prompt], device=device) for x in (k, v)))

    def token(back):
        return [[x[len(x) - back][None] for x in qkv] for *qkv, _ in layers]

    inputs = [[torch.tensor(x, device=device) for x in qkv] for qkv in token(1)]

    def forward():
        plan = paged.plan(pools[0], table, lengths, starts, q_heads=q_heads, selection=selection)
        return [
            paged.step(plan, pools[layer], *qkv, layer=layer, return_lse=True, **listing)
            for layer, qkv in enumerate(inputs)
        ]

    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = forward()

    for back in range(QUERIES, 0, -1):
        lengths += 1
        for tensors, arrays in zip(inputs, token(back), strict=True):
            for x, array in zip(tensors, arrays, strict=True):
                x.copy_(torch.from_numpy(array))
        if device == "cuda":
            graph.replay()
        else:
            results = forward()
        for layer, qkv in enumerate(token(back)):
            served = cache.step(sequence, layer, *qkv, selection=selection, **listing)
            output, lse, read, *_ = (x.cpu().numpy() for x in results[layer])
            assert np.array_equal(read, served.tokens if method == "sample" else served.blocks)
            assert np.array_equal(output, served.output)
            assert np.array_equal(lse, served.lse)
