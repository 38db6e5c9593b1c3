"""Decodes through plain gRPC stubs, as a client in any other language would.

python -m grpc_tools.protoc -I PROTO --python_out=. --grpc_python_out=. PROTO/winnow/v1/*.proto
PYTHONPATH=. python plain_grpc.py 127.0.0.1:50051
"""

import sys
from typing import Any

import grpc
import numpy as np
from winnow.v1 import attention_pb2, attention_pb2_grpc, cache_pb2, cache_pb2_grpc, tensor_pb2

KV_HEADS, Q_HEADS, DIM = 2, 8, 64
FLOAT16 = tensor_pb2.D_TYPE_FLOAT16
random = np.random.default_rng(0)


def tensor(tokens: int, heads: int) -> Any:
    x = random.standard_normal((tokens, heads, DIM)).astype("<f2")
    return tensor_pb2.Tensor(dtype=FLOAT16, shape=x.shape, data=x.tobytes())


with grpc.insecure_channel(sys.argv[1]) as channel:
    caches = cache_pb2_grpc.CacheServiceStub(channel)
    attention = attention_pb2_grpc.AttentionServiceStub(channel)

    spec = cache_pb2.CacheSpec(layers=1, kv_heads=KV_HEADS, head_dim=DIM, dtype=FLOAT16)
    caches.CreateCache(cache_pb2.CreateCacheRequest(name="plain", spec=spec))
    created = caches.CreateSequences(cache_pb2.CreateSequencesRequest(cache="plain", count=1))
    handle = created.sequences[0].handle

    # A write says where its tokens go, and has a serial above the last one's. So it is safe to
    # repeat. Each call renews the sequence's lease, and RenewSequences does while it is idle.
    length = 0
    for serial, tokens in enumerate([20_000, 1, 1, 1], start=1):
        item = attention_pb2.Item(sequence=handle, tokens=tokens, position=length, serial=serial)
        new = {"k": tensor(tokens, KV_HEADS), "v": tensor(tokens, KV_HEADS)}
        if length == 0:
            attention.Append(attention_pb2.AppendRequest(cache="plain", items=[item], **new))
        else:
            q = tensor(tokens, Q_HEADS)
            step = attention_pb2.StepRequest(cache="plain", items=[item], q=q, **new)
            result = attention.Step(step).result
        length += tokens

    output = np.frombuffer(result.output.data, "<f2").reshape(result.output.shape)
    print(
        f"{length} tokens; output {output.shape}; read {result.bytes_read / result.dense_bytes:.0%}"
    )
    caches.ReleaseSequences(cache_pb2.ReleaseSequencesRequest(sequences=[handle]))
