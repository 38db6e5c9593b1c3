"""The server as a process: flags, health, reflection, metrics and shutdown."""

import json
import re
import signal
import subprocess
from datetime import UTC, datetime

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import winnow
from harness import Rig, read_metrics


@pytest.fixture
def server():
    with winnow.LocalServer(device="cpu", memory="64 MiB") as running:
        yield running


def test_health_and_reflection(server):
    with grpc.insecure_channel(server.address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(health).status == health_pb2.HealthCheckResponse.SERVING
        check = health_pb2_grpc.HealthStub(channel).Check
        assert (
            check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING
        )
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            check(health_pb2.HealthCheckRequest(service="other"))
        services = ProtoReflectionDescriptorDatabase(channel).get_services()
        names = ["Admin", "Attention", "Cache", "Lane", "Operators", "Session"]
        assert {f"winnow.v1.{name}Service" for name in names} <= set(services)
        server.process.terminate()
        assert next(health).status == health_pb2.HealthCheckResponse.NOT_SERVING


def test_metrics(server):
    with winnow.connect(server.address) as client:
        rig = Rig(client)
        sequence = rig.sequence(5000)
        result = rig.cache.attend([sequence], 0, rig.q(1))
        with pytest.raises(winnow.InvalidArgumentError):
            sequence.truncate(-1)
        status = client.status()
        metrics = read_metrics(server)
    expected = {
        'requests_total{code="OK",method="Attend"}': 1,
        'requests_total{code="INVALID_ARGUMENT",method="TruncateSequences"}': 1,
        'request_seconds_count{method="Append"}': 1,
        "compute_seconds_count": 4,  # The append has three parts.
        "launch_requests_sum": 4,
        "read_bytes_total": result.bytes_read,
        "dense_bytes_total": result.dense_bytes,
        "pool_bytes": 2**26,
        # 79 pages of keys and values, 78 of sketches, and their two tables.
        "pool_free_bytes": 2**26 - 79 * 65_536 - 78 * 1536 - 2 * 512,
        "pages": status.pages_in_use,
        'tier_pages{tier="device"}': status.pages_in_use,
        'tier_pages{tier="host"}': 0,
        "batch_size_sum": 2,
        "queue_seconds_count": 4,
        "streams": 1,
        "draining": 0,
        "caches": 1,
        "sequences": 1,
    }
    assert {name: metrics[name] for name in expected} == expected


def test_json_logs(tmp_path):
    address = f'unix:{tmp_path}/"é\\'
    with winnow.LocalServer(
        device="cpu", memory="64m", log_format="json", listen=address
    ) as server:
        assert server.address == address
    lines = [json.loads(line) for line in server.log().splitlines()]
    assert f"listening on {address}" in [line["message"] for line in lines]
    assert {line["level"] for line in lines} == {"info"}
    assert datetime.fromisoformat(lines[0]["time"]).tzinfo == UTC


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_shutdown_is_clean_with_clients_connected(server, stop, shared_memory):
    with winnow.connect(server.address, retry_for=0, shared_memory=shared_memory) as client:
        Rig(client).sequence(100).release()
        server.process.send_signal(stop)
        assert server.process.wait(30) == 0
        with pytest.raises(winnow.UnavailableError):
            client.status()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--device=cuda:99", "cannot open cuda:99|built without CUDA"),
        ("--device=tpu", "must be auto, cpu or cuda:N"),
        ("--memory=lots", "must be a size such as 8GiB"),
        ("--memory=8", "memory, in bytes, is 8, and must be from 1048576"),
        ("--audit_rate=1.5", "audit_rate is 1.5, and must be from 0 to 1"),
        ("--lease=0", "lease is 0 seconds"),
        ("--listen={address}", "cannot listen on"),
        ("--metrics_listen={metrics_address}", "cannot listen on .*already in use"),
        ("--lane_listen=here", 'lane_listen is "here", and must be auto, unix:PATH or empty'),
        ("--lane_size=1m", "lane_size, in bytes, is 1048576, and must be from 4194304"),
        ("--launch_timeout=0", "launch_timeout is 0 seconds"),
        ("--drain_timeout=-1", "drain_timeout is -1 seconds"),
        ("--max_tensor_rank=9", "max_tensor_rank is 9, and must be from 3 to 8"),
        ("--log_format=xml", 'log_format is "xml", and must be text or json'),
        ("--health_listen={metrics_address}", "cannot listen on .*already in use"),
        ("--listen=127.0.0.1:65536", "listen is .*, and its port must be from 0 to 65535"),
        ("--metrics_listen=127.0.0.1:70000", "metrics_listen is .*, and its port must be from 0"),
        ("--listen=http://127.0.0.1:0", "must be HOST:PORT, with no scheme"),
        ("--max_overhead=1m", "max_overhead, in bytes, is 1048576, and must be from 16777216"),
        ("--tokens=/dev/zero", "/dev/zero must have at most 67108864 bytes"),
        ("--listen=0.0.0.0:0", "not loopback: that needs --tokens, --tls_client_ca or --allow_"),
        ("--listen=[::]:0", "not loopback"),
        ("--tokens=/no/such/file", "tokens: cannot read /no/such/file: No such file"),
        ("--tokens=/dev/null", "tokens: cannot read /dev/null: No data"),
        (f"--tls_key={__file__}", "TLS needs both --tls_certificate and --tls_key"),
        ("serve", '"serve" is no flag'),
    ],
)
def test_bad_flags_stop_the_server(server, flag, message):
    command = [
        "winnow-server",
        "--device=cpu",
        "--listen=127.0.0.1:0",
        "--metrics_listen=",
        flag.format(**vars(server)),
    ]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert run.returncode == 1
    assert re.search(message, run.stderr)


def test_auto_picks_a_gpu_if_there_is_one(has_gpu):
    with winnow.LocalServer(memory="64m") as server, winnow.connect(server.address) as client:
        assert client.status().device == ("cuda:0" if has_gpu else "cpu")
