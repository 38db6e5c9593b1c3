"""The server as seen through plain grpcio stubs, generated from proto/."""

import grpc
import numpy as np
import pytest

import oracle
from harness import assert_close
from stubs import Code, Wire, assert_refused, tokens

TRANSPORTS = ["grpc"]


@pytest.fixture
def wire(pb, server, client):
    with grpc.insecure_channel(server.address) as channel:
        yield Wire(pb, channel)


def test_unary_calls(pb, wire):
    x = tokens(100)
    result = wire.attention.Step(wire.step(x, 0, 1)).result
    expected, _ = oracle.attention(x[-1], x, x, [np.arange(100)], oracle.Logits(8**-0.5))
    assert_close(np.frombuffer(result.output.data, np.float32)[None, -8:], expected, 1e-5)

    read = wire.caches.ReadSequence(pb.ReadSequenceRequest(sequence=wire.handle))
    assert read.k == wire.tensor(x)
    assert pb.AdminServiceStub(wire.channel).GetStatus(pb.GetStatusRequest()).sequences == 1
    table = pb.Tensor(dtype=pb.D_TYPE_INT32, shape=[1], data=bytes(4))
    request = pb.BlockMeansRequest(keys=wire.tensor(x[None, :1]), block_table=table)
    assert pb.OperatorsServiceStub(wire.channel).BlockMeans(request).means == wire.tensor(x[:1])


def test_a_step_delivered_twice_is_appended_once(wire):
    wire.attention.Step(wire.step(tokens(3000), 0, 1))
    request = wire.step(tokens(2, seed=1), 3000, 2)
    first, second = wire.attention.Step(request), wire.attention.Step(request)
    assert first.result.output == second.result.output
    assert wire.lengths() == [3002, 0]

    step = wire.attention.Step
    assert_refused(step, wire.step(tokens(1), 3002, 1), Code.FAILED_PRECONDITION, "serial is 1")
    assert_refused(step, wire.step(tokens(1), 3002, 2), Code.FAILED_PRECONDITION, "serial is 2")
    assert_refused(
        step, wire.step(tokens(2), 3000, 3), Code.FAILED_PRECONDITION, "position is 3000"
    )
    assert_refused(step, wire.step(tokens(1), 3002, 0), Code.INVALID_ARGUMENT, "serial is 0")


def test_a_token_that_fails_between_layers_is_repeated(wire):
    for layer in (0, 1):
        wire.attention.Step(wire.step(tokens(5), 0, 1 + layer, layer))
    x = tokens(1, seed=1)
    first = wire.attention.Step(wire.step(x, 5, 3))
    delayed = wire.step(x, 5, 4, layer=1)

    wire.truncate(5, serial=5)
    for late in (delayed, wire.step(x, 5, 3)):
        assert_refused(wire.attention.Step, late, Code.FAILED_PRECONDITION, "serial")
    assert wire.attention.Step(wire.step(x, 5, 6)).result.output == first.result.output
    wire.attention.Step(wire.step(x, 5, 7, layer=1))
    wire.truncate(5, serial=5)
    assert wire.lengths() == [6, 6]


def test_creating_forking_and_releasing_are_safe_to_retry(pb, wire):
    create = pb.CreateSequencesRequest(cache="raw", count=2, idempotency_key=b"one")
    fork = pb.ForkSequencesRequest(items=[{"sequence": wire.handle}] * 2, idempotency_key=b"two")
    created = wire.caches.CreateSequences(create)
    assert wire.caches.CreateSequences(create) == created
    assert wire.caches.ForkSequences(fork) == wire.caches.ForkSequences(fork)
    assert wire.caches.DescribeCache(pb.DescribeCacheRequest(name="raw")).cache.sequences == 5

    handles = [sequence.handle for sequence in created.sequences]
    for _ in range(2):
        wire.caches.ReleaseSequences(pb.ReleaseSequencesRequest(sequences=handles[:1]))
    assert wire.caches.RenewSequences(pb.RenewSequencesRequest(sequences=handles)).lost == [0]


def test_an_error_names_its_items_in_a_trailer(pb, wire):
    request = pb.DescribeSequencesRequest(sequences=[wire.handle, "gone"])
    failure = assert_refused(wire.caches.DescribeSequences, request, Code.NOT_FOUND, "item 1")
    error = pb.Error.FromString(dict(failure.trailing_metadata())["winnow-error-bin"])
    assert (error.items, error.sequence_lost) == ([1], True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": bytes(31)}, "k has 31 bytes of data, and float32 of shape [1, 1, 8] takes 32"),
        ({"shape": [2**62, 4, 8]}, "span at most"),
        ({"shape": [2**32, 2**32, 0], "data": b""}, "span at most"),
        ({"shape": [-1, -1, 8]}, "must be at least 0"),
        ({"shape": [1] * 9}, "k has 9 dimensions, and the limit is 8"),
        ({"dtype": 0}, "k is missing or has no known dtype"),
        ({"dtype": 257}, "it is 257"),
    ],
)
def test_malformed_tensors(pb, wire, change, message):
    request = wire.step(tokens(1), 0, 1)
    request.k.CopyFrom(
        pb.Tensor(**{"dtype": pb.D_TYPE_FLOAT32, "shape": [1, 1, 8], "data": bytes(32)} | change)
    )
    assert_refused(wire.attention.Step, request, Code.INVALID_ARGUMENT, message)
    assert wire.lengths() == [0, 0]


def test_a_session_answers_in_order_and_survives_errors(pb, wire):
    requests = [
        pb.SessionRequest(id=1, step=wire.step(tokens(4), 0, 1)),
        pb.SessionRequest(id=2, step=wire.step(tokens(1), 9, 2)),
        pb.SessionRequest(id=3),
        pb.SessionRequest(id=4, chunk={"field": "step.k"}),
        pb.SessionRequest(
            id=5,
            truncate_sequences={"items": [{"sequence": wire.handle, "length": 2, "serial": 3}]},
        ),
        pb.SessionRequest(id=6, step=wire.step(tokens(1), 2, 4)),
    ]
    replies = list(wire.session(iter(requests)))
    assert [reply.id for reply in replies] == [1, 2, 3, 4, 5, 6]
    codes = [
        Code.OK,
        Code.FAILED_PRECONDITION,
        Code.UNIMPLEMENTED,
        Code.INVALID_ARGUMENT,
        Code.OK,
        Code.OK,
    ]
    assert [reply.error.code for reply in replies] == [code.value[0] for code in codes]
    assert wire.lengths() == [3, 0]


def test_a_chunked_transfer_is_all_or_nothing(pb, wire):
    x = tokens(200_000)
    step = wire.step(x, 0, 1)
    append = pb.AppendRequest(cache="raw", items=step.items, k=step.k, v=step.v)
    append.k.data = append.v.data = b""
    data = x.tobytes()
    chunks = [
        pb.SessionRequest(chunk={"field": f"append.{name}", "data": data[at : at + 999_999]})
        for name in "kv"
        for at in range(0, len(data), 999_999)
    ]
    head = pb.SessionRequest(append=append, chunks=len(chunks))
    read = pb.SessionRequest(read_sequence={"sequence": wire.handle})

    (broken_off,) = wire.session(iter([head, *chunks[:-1]]))
    assert "ended after 13 of 14 chunks" in broken_off.error.message
    stray = pb.SessionRequest(chunk={"field": "append.cache"})
    misdirected, after = wire.session(iter([head, stray, *chunks[1:], read]))
    assert "is no tensor" in misdirected.error.message
    assert after.read_sequence.k.shape[0] == 0

    _, reply, *pieces = wire.session(iter([head, *chunks, read]))
    assert reply.chunks == len(pieces)
    assert b"".join(p.chunk.data for p in pieces if p.chunk.field == "read_sequence.v") == data


def test_an_append_in_parts(pb, wire):
    x = tokens(30)
    step = wire.step(x, 0, 1)
    append = pb.AppendRequest(cache="raw", items=step.items, k=step.k, v=step.v)
    append.k.data = append.v.data = b""
    head = pb.SessionRequest(append=append, parts=2)
    parts = [
        pb.SessionRequest(part={"tokens": len(rows)}, payload=rows.tobytes() + (-rows).tobytes())
        for rows in (x[:7], x[7:])
    ]
    read = pb.SessionRequest(read_sequence={"sequence": wire.handle})

    for wrong, message in [
        ([head, parts[0]], "ended after 1 of 2 parts"),
        ([head, pb.SessionRequest(part={"tokens": 7}), parts[1]], "part has 448 bytes at offset 0"),
        ([head, parts[0], pb.SessionRequest(part={"tokens": 7}, payload=bytes(9))], "the 9 of"),
        ([pb.SessionRequest(step=step, payload=bytes(2**22))], "payload has 4194304 bytes"),
        ([pb.SessionRequest(step=step, parts=2), *parts], "except for an Append"),
        ([pb.SessionRequest(step=step, output_offset=3 << 20)], "output has 960 bytes"),
    ]:
        (reply,) = wire.session(iter(wrong))
        assert message in reply.error.message
        assert wire.lengths() == [0, 0]
    _, reply = wire.session(iter([head, *parts, read]))
    assert (reply.read_sequence.k, reply.read_sequence.v) == (wire.tensor(x), wire.tensor(-x))


def test_tensors_in_a_payload(pb, wire):
    x = tokens(5)
    expected = wire.attention.Step(wire.step(x, 0, 1)).result.output
    step = wire.step(x, 0, 2, layer=1)
    for tensor in (step.q, step.k, step.v):
        tensor.data, tensor.offset = b"", 16
    request = pb.SessionRequest(step=step, payload=bytes(16) + x.tobytes(), output_offset=1024)
    (reply,) = wire.session(iter([request]))
    assert (reply.payload, reply.step.result.output.shape) == (expected.data, expected.shape)


def test_the_client_reads_what_stubs_wrote(wire, client):
    wire.attention.Step(wire.step(tokens(3), 0, 2**40))
    cache = client.open_cache("raw")
    adopted = cache.sequence(wire.handle)
    cache.append([adopted], 0, tokens(1), tokens(1))
    assert wire.lengths() == [4, 0]


def test_kept_results_and_pruning_are_safe_to_retry(pb, wire):
    ops = pb.OperatorsServiceStub(wire.channel)
    request = pb.SoftmaxRequest(x=wire.tensor(tokens(2)), keep={"idempotency_key": "once"})
    kept = ops.Softmax(request).y
    assert (ops.Softmax(request).y, kept.data, kept.lease_seconds) == (kept, b"", 60)

    spec = {"height": 64, "width": 64, "block_height": 16, "block_width": 16}
    created = pb.CreateMatrixRequest(spec=spec | {"dtype": kept.dtype}, count=8, random=True)
    matrix = ops.CreateMatrix(created).matrix.handle
    prune = pb.PruneRequest(matrix=matrix, ratio=0.5, idempotency_key="once")
    read = pb.ReadMatrixRequest(matrix=matrix, index=True, values=True)
    first = ops.Prune(prune), ops.ReadMatrix(read)
    assert (ops.Prune(prune), ops.ReadMatrix(read)) == first
    wire.caches.ReleaseSequences(pb.ReleaseSequencesRequest(sequences=[kept.handle, matrix]))


def test_a_handle_must_fit_where_it_is_used(pb, wire):
    ops = pb.OperatorsServiceStub(wire.channel)
    stored = ops.StoreTensor(pb.StoreTensorRequest(tensor=wire.tensor(tokens(1)))).tensor
    like = {"dtype": stored.dtype, "shape": stored.shape, "handle": stored.handle}
    for change, code, message in [
        ({"shape": [9]}, Code.INVALID_ARGUMENT, "must match its handle's 8 elements of float32"),
        ({"shape": [16], "dtype": 1}, Code.INVALID_ARGUMENT, "x is float16 of shape [16]"),
        ({"shape": [2**20, 2**20]}, Code.RESOURCE_EXHAUSTED, "--memory"),
        ({"data": bytes(32)}, Code.INVALID_ARGUMENT, "x has data and a handle"),
        ({"handle": wire.handle}, Code.NOT_FOUND, "x is lost"),
    ]:
        assert_refused(ops.Softmax, pb.SoftmaxRequest(x=like | change), code, message)
    step = wire.step(tokens(1), 0, 1)
    step.k.CopyFrom(stored)
    assert_refused(wire.attention.Step, step, Code.INVALID_ARGUMENT, "only operators take")
    wire.caches.ReleaseSequences(pb.ReleaseSequencesRequest(sequences=[stored.handle]))
