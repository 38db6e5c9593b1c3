"""Arrays as users hand them over, and the client's manners inside a Python process."""

import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import winnow
from harness import DTYPES, paused


def unaligned(x):
    return np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda x: x[::-1, :, ::-1].copy()[::-1, :, ::-1],
        lambda x: x.repeat(2, 2)[..., ::2],
        lambda x: np.concatenate([x, x], 1)[:, : x.shape[1]],
        lambda x: x.astype(">f4"),
        unaligned,
    ],
    ids=["fortran", "reversed", "stepped", "sliced", "big-endian", "unaligned-read-only"],
)
def test_any_layout_works_like_a_plain_one(make_rig, disguise):
    rig = make_rig()
    arrays = rig.q(20), *rig.kv(20)
    plain = rig.cache.step(rig.sequence(), 0, *arrays, lengths=20)
    odd = rig.cache.step(rig.sequence(), 0, *map(disguise, arrays), lengths=20)
    assert np.array_equal(odd.output, plain.output)


@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors_come_back_as_they_came(client, device, dtype):
    kind = getattr(torch, dtype)
    cache = client.cache("torch", layers=1, kv_heads=2, head_dim=64, dtype=kind)
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(heads, 30, 64, dtype=kind, device=device).transpose(0, 1) for heads in (4, 2, 2)
    )
    sequence = cache.create_sequence()
    sinks = torch.full((4,), -torch.inf, dtype=kind, requires_grad=True)
    result = cache.step(
        [sequence], 0, q.requires_grad_(), k, v, lengths=torch.tensor([30]), sink_logits=sinks
    )

    heads_first = (x.transpose(0, 1).float() for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *heads_first, is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(
        result.output, expected.transpose(0, 1).to(kind), atol=2e-2, rtol=2e-2
    )
    assert (result.lse.dtype, result.lse.device) == (torch.float32, q.device)
    assert torch.equal(sequence.read()[1], v)

    out = torch.empty_like(q)
    assert cache.attend([sequence], 0, q, lengths=[30], out=out).output is out
    assert torch.equal(out, result.output)


def test_integers_of_any_kind(make_rig):
    rig = make_rig(layers=np.int16(2), dtype=np.float32)
    a, b = rig.cache.create_sequences(np.uint8(2))
    rig.cache.append((a, b), np.int8(1), *rig.kv(300), lengths=np.array([200, 100], np.uint16))
    rig.cache.truncate(iter([a, b]), range(150, 0, -100))
    out = np.empty((1, 8, 64), np.float32)[:, ::2]
    selection = winnow.Selection(budget=np.int32(128))
    result = rig.cache.attend(
        a, torch.tensor(1), rig.q(1), selection=selection, out=out, return_blocks=True
    )
    assert (a.length(np.uint64(1)), b.length(1), result.blocks.shape[2]) == (150, 50, 8)
    assert result.output is out


@pytest.fixture
def frozen(shared_memory):
    """A client whose server has stopped answering."""
    with (
        winnow.LocalServer(device="cpu") as server,
        winnow.connect(server.address, timeout=2, shared_memory=shared_memory) as client,
        paused(server),
    ):
        yield client


def test_other_threads_run_during_a_call_and_ctrl_c_ends_it(frozen):
    # A shell's background job starts with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        frozen.status()


def test_a_timeout(frozen):
    with pytest.raises(winnow.DeadlineExceededError, match="timeout of 2 seconds"):
        frozen.status()


def test_closing_ends_calls(frozen):
    threading.Timer(0.1, frozen.close).start()
    for _ in range(2):
        with pytest.raises(winnow.FailedPreconditionError, match="closed"):
            frozen.status()


def test_nobody_listening(tmp_path):
    with pytest.raises(winnow.UnavailableError, match="cannot reach a Winnow server at unix:"):
        winnow.connect(f"unix:{tmp_path}/nothing", retry_for=0.2)


@pytest.mark.parametrize("imports", ["winnow, grpc, torch", "torch, grpc, winnow"])
def test_imports_beside_grpcio_and_pytorch(server, imports):
    program = f"""
import {imports}
grpc.channel_ready_future(grpc.insecure_channel({server.address!r})).result(30)
print(winnow.connect({server.address!r}).ops.top_k(torch.arange(5.0), [0, 5], 1).indices)
"""
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert (run.stdout, run.stderr) == ("tensor([4], dtype=torch.int32)\n", "")
