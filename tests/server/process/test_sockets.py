"""Addresses, descriptors, and servers that go away and come back."""

import contextlib
import os
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import winnow
from harness import Rig, eventually, free_port, paused, probe, python, running

SPEC = {"layers": 1, "kv_heads": 1, "head_dim": 8, "dtype": "float32"}


def restart(start, server):
    server.process.kill()
    server.process.wait()
    return start(listen=server.address)


def port_of(address):
    return int(address.rsplit(":", 1)[1])


@pytest.fixture
def ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")


def test_running_out_of_descriptors_does_no_lasting_harm(start):
    server = start(wrapper=["prlimit", "--nofile=256"])
    rig = Rig(winnow.connect(server.address))
    with contextlib.ExitStack() as connections:
        for _ in range(300):
            connections.enter_context(
                socket.create_connection(("127.0.0.1", port_of(server.address)))
            )
        assert probe(server, "livez") == 200
        rig.step([rig.sequence(100)])
    assert winnow.connect(server.address, shared_memory=True).status().sequences == 1


@pytest.mark.parametrize("flag", ["listen", "lane_listen"])
def test_a_unix_socket_is_taken_over_only_from_the_dead(start, tmp_path, flag):
    path = {flag: f"unix:{tmp_path}/socket"}
    first = start(**path)
    with pytest.raises(winnow.UnavailableError, match="already in use"):
        start(**path)
    assert winnow.connect(first.address, shared_memory=True).status().caches == 0
    first.process.kill()
    first.process.wait()
    assert winnow.connect(start(**path).address, shared_memory=True).status().caches == 0


def test_each_wildcard_opens_what_it_names(start, tokens, ipv6):
    server = start(
        listen="0.0.0.0:0", health_listen="[::]:0", metrics_listen="[::]:0", tokens=tokens
    )
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("::1", port_of(server.address)))
    for host in ("127.0.0.1", "[::1]"):
        for address, path in [
            (server.health_address, "livez"),
            (server.metrics_address, "metrics"),
        ]:
            with urllib.request.urlopen(f"http://{host}:{port_of(address)}/{path}") as page:
                assert page.status == 200


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("127.0.0.1:65536", "its port must be from 0 to 65535"),
        ("localhost:port", "its port must be from 0 to 65535"),
        ("http://127.0.0.1:1", "must be HOST:PORT, with no scheme"),
        ("localhost", "must be HOST:PORT"),
    ],
)
def test_an_address_that_cannot_be_one(address, message):
    with pytest.raises(winnow.InvalidArgumentError, match=message):
        winnow.connect(address)


def test_no_proxy_stands_before_loopback_or_a_name_in_no_proxy(start, tmp_path):
    server = start()
    (tmp_path / "hosts").write_text("127.0.0.1 node.winnow.test\n")
    environment = os.environ | {
        "https_proxy": f"http://127.0.0.1:{free_port()}",
        "no_proxy": "example.test, .winnow.test",
        "LD_PRELOAD": "libnss_wrapper.so",
        "NSS_WRAPPER_HOSTS": str(tmp_path / "hosts"),
    }
    program = f"""
    for host in ("127.0.0.1", "localhost", "node.winnow.test"):
        print(winnow.connect(host + ":{port_of(server.address)}", retry_for=0).status().caches)
    """
    assert python(program, env=environment).split() == ["0"] * 3


def test_the_server_outlives_the_reader_of_its_log():
    address = f"127.0.0.1:{free_port()}"
    flags = ["--device=cpu", f"--listen={address}", "--metrics_listen=", "--lease=0.1"]
    with running("winnow-server", *flags, stderr=subprocess.PIPE) as process:
        client = winnow.connect(address, retry_for=30)
        process.stderr.close()
        client.cache("c", **SPEC).create_sequence()
        eventually(lambda: client.status().sequences == 0)  # The end of a lease is logged.
        process.terminate()
        assert process.wait(30) == 0


def test_a_call_finds_a_server_that_is_back_in_time(start, shared_memory):
    server = start()
    client = winnow.connect(server.address, retry_for=8, keepalive=60, shared_memory=shared_memory)
    server.process.kill()
    server.process.wait()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.ops.softmax, np.ones(2))
        time.sleep(1.5)
        start(listen=server.address)
        assert call.result().tolist() == [0.5, 0.5]


def test_a_frozen_server_is_noticed_long_before_the_timeout(start, shared_memory):
    server = start()
    options = {"keepalive": 1, "retry_for": 0, "timeout": 10, "shared_memory": shared_memory}
    rig = Rig(winnow.connect(server.address, **options))
    sequence = rig.sequence(10)
    with paused(server), pytest.raises(winnow.NodeLostError):
        rig.attend([sequence], rig.q(1))
    rig.step([sequence])


def test_a_cache_from_before_a_restart_keeps_its_spec(start):
    server = start()
    cache = winnow.connect(server.address).cache("c", **SPEC)
    server = restart(start, server)
    assert cache.create_sequence().length() == 0
    server = restart(start, server)
    winnow.connect(server.address).cache("c", **SPEC)
    assert cache.create_sequence().length() == 0

    server = restart(start, server)
    other = winnow.connect(server.address).cache("c", **SPEC, window=4).create_sequence()
    for use in (cache.create_sequence, lambda: cache.sequence(other.handle)):
        with pytest.raises(winnow.AlreadyExistsError, match="window"):
            use()
