"""Plain grpcio stubs, generated from proto/."""

import contextlib
import importlib
import subprocess
import sys
import threading
import types
from pathlib import Path

import grpc
import numpy as np
import pytest

import winnow

PROTO = Path(__file__).parents[2] / "proto"
Code = grpc.StatusCode


def generate(out):
    """Every message and stub."""
    sources = sorted(PROTO.glob("winnow/v1/*.proto"))
    arguments = [
        f"-I{PROTO}",
        f"--python_out={out}",
        f"--grpc_python_out={out}",
        *map(str, sources),
    ]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *arguments], check=True)
    winnow.__path__.append(str(out / "winnow"))
    names = {}
    for module in out.glob("winnow/v1/*.py"):
        names |= vars(importlib.import_module(f"winnow.v1.{module.stem}"))
    return types.SimpleNamespace(**names)


class Wire:
    """A cache of two layers, and one sequence in it."""

    def __init__(self, pb, channel):
        self.pb = pb
        self.caches = pb.CacheServiceStub(channel)
        self.attention = pb.AttentionServiceStub(channel)
        self.session = pb.SessionServiceStub(channel).Session
        self.channel = channel
        spec = {"layers": 2, "kv_heads": 1, "head_dim": 8, "dtype": pb.D_TYPE_FLOAT32}
        self.caches.CreateCache(pb.CreateCacheRequest(name="raw", spec=spec))
        created = self.caches.CreateSequences(pb.CreateSequencesRequest(cache="raw", count=1))
        self.handle = created.sequences[0].handle

    def tensor(self, array):
        return self.pb.Tensor(dtype=self.pb.D_TYPE_FLOAT32, shape=array.shape, data=array.tobytes())

    def step(self, x, position, serial, layer=0):
        """With x as q, k and v."""
        item = {
            "sequence": self.handle,
            "layer": layer,
            "tokens": len(x),
            "position": position,
            "serial": serial,
        }
        tensors = dict.fromkeys("qkv", self.tensor(x))
        return self.pb.StepRequest(cache="raw", items=[item], **tensors)

    def truncate(self, length, serial):
        item = {"sequence": self.handle, "length": length, "serial": serial}
        self.caches.TruncateSequences(self.pb.TruncateSequencesRequest(items=[item]))

    def lengths(self):
        request = self.pb.DescribeSequencesRequest(sequences=[self.handle])
        return list(self.caches.DescribeSequences(request).sequences[0].lengths)


def tokens(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 1, 8), np.float32)


def assert_refused(call, request, code, message):
    with pytest.raises(grpc.RpcError) as raised:
        call(request)
    assert raised.value.code() == code
    assert message in raised.value.details()
    return raised.value


@contextlib.contextmanager
def busy_streams(server, count, token=""):
    """Sessions that never go idle. Yields how many the server took."""
    done = threading.Event()

    def empty_messages():
        yield b""
        while not done.wait(0.1):
            yield b""

    with grpc.insecure_channel(server.address) as channel:
        session = channel.stream_stream("/winnow.v1.SessionService/Session")
        streams = []
        with contextlib.suppress(grpc.RpcError):
            while len(streams) < count:
                stream = session(empty_messages(), metadata=[("authorization", f"Bearer {token}")])
                next(stream)
                streams.append(stream)
        try:
            yield len(streams)
        finally:
            done.set()
