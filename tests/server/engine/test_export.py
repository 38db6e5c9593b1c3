"""Sequences that are saved and loaded, or moved."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import winnow
from harness import ROOT, Rig

VERSION_1 = ROOT / "tests/fixtures/sequence_v1.winnow"
TINY = {"layers": 3, "kv_heads": 1, "head_dim": 8, "dtype": "float16", "window": 4}
WIDE = {"layers": 8, "kv_heads": 8, "head_dim": 128, "dtype": "float16", "representation": "mean"}
SPARSE = winnow.Selection(budget=512)


def same(a, b):
    return all(x is y or x.tobytes() == y.tobytes() for x, y in zip(a, b, strict=True))


def await_pages(client, condition):
    deadline = time.monotonic() + 30
    while not condition(client.status().pages_in_use):
        assert time.monotonic() < deadline


@pytest.mark.parametrize(
    ("spec", "change"),
    [
        ({"kv_heads": 8, "dtype": "bfloat16"}, {}),
        ({"value_dim": 32}, {"block_size": 64, "representation": "min_max"}),
        ({"value_dim": 32, "value_in_key": True, "block_size": 128}, {"block_size": 32}),
        ({"host": True}, {"host": False}),
        ({}, {"host": True}),
        ({"dtype": "float16", "fp8": True}, {"representation": "mean"}),
        ({"window": 1500, "rollback": 0}, {"rollback": 4000}),
        ({"window": 1500, "representation": "mean"}, {"block_size": 128}),
    ],
    ids=str,
)
def test_a_loaded_sequence_goes_on_as_the_saved_one(make_rig, tmp_path, spec, change):
    source, target = make_rig(**spec), make_rig(**spec | change)
    saved = source.sequence(3333)
    saved.save(tmp_path / "chat")
    assert [path.name for path in tmp_path.iterdir()] == ["chat"]
    loaded = target.cache.load(tmp_path / "chat", lease=77)
    assert (loaded.describe().lengths, loaded.describe().lease_seconds) == ([3333], 77)
    target.held[loaded] = source.held[saved]
    for tokens in (1, 1, 70):
        target.step([loaded], [tokens], selection=SPARSE, scale=0.1)
    if not change:
        q = source.q(1)
        results = [
            rig.cache.attend([one], 0, q, selection=SPARSE, positions=[3332], return_blocks=True)
            for rig, one in [(source, saved), (target, loaded)]
        ]
        assert same(*((result.blocks, result.output) for result in results))


def test_what_a_window_had_freed_stays_freed(make_rig, tmp_path):
    source, target = make_rig(window=10, rollback=20), make_rig(window=10, rollback=999)
    saved = source.sequence(1190)
    saved.save(tmp_path / "chat")
    loaded = target.cache.load(tmp_path / "chat")
    assert same(loaded.read(start=1152), saved.read(start=1152))
    for refused in (lambda: loaded.read(start=1151), lambda: loaded.truncate(1161)):
        with pytest.raises(winnow.FailedPreconditionError, match="window has freed"):
            refused()
    target.held[loaded] = source.held[saved]
    target.truncate(loaded, 1162)
    target.step([target.fork(loaded), loaded], [1000, 60])
    target.truncate(loaded, 0)
    target.step([loaded], [100])


def test_version_1_loads(client):
    loaded = client.cache("tiny", **TINY).load(VERSION_1)
    assert loaded.describe().lengths == [133, 0, 2]
    expected = np.arange(133 * 8).reshape(133, 1, 8).astype("float16")
    assert same(loaded.read(0, 128), (expected[128:], -expected[128:]))
    assert same(loaded.read(2), (expected[:2], -expected[:2]))


def test_any_cut_or_changed_byte_is_noticed_and_leaves_nothing(client, tmp_path):
    cache, whole = client.cache("tiny", **TINY), VERSION_1.read_bytes()
    cuts = [(whole[:i], "is cut short|breaks off|is empty") for i in range(len(whole))]
    flips = [
        (whole[:i] + bytes([whole[i] ^ bit]) + whole[i + 1 :], None)
        for i in range(len(whole))
        for bit in (1, 128)
    ]
    named = [
        (whole.replace(b"\x08\x01", b"\x08\x02", 1), "version is 2, and must be 1"),
        (whole[:100] + b"?" + whole[101:], "at token 128 of layer 0, a chunk fails its checksum"),
        (whole + whole, "more follows its end marker"),
        (b"\xff\xff\xff\x7f", "has 268435455 bytes, and the limit is"),
    ]
    for damaged, message in cuts + flips + named:
        (tmp_path / "chat").write_bytes(damaged)
        with pytest.raises(winnow.InvalidArgumentError, match=message):
            cache.load(tmp_path / "chat")
    assert (client.status().sequences, client.status().pages_in_use) == (0, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv_heads": 2}, "kv_heads: 1 -> 2"),
        ({"dtype": "bfloat16"}, "dtype"),
        ({"window": 5}, "4 -> 5"),
    ],
)
def test_a_cache_that_does_not_match_is_named(client, change, message):
    with pytest.raises(winnow.InvalidArgumentError, match=f"does not match.*{message}"):
        client.cache("other", **TINY | change).load(VERSION_1)


def test_paths_that_cannot_be_used(client, tmp_path):
    cache = client.cache("tiny", **TINY)
    with pytest.raises(winnow.NotFoundError, match="cannot read"):
        cache.load(tmp_path / "absent")
    with pytest.raises(winnow.WinnowError, match="Is a directory"):
        cache.load(tmp_path)
    with cache.create_sequence() as chat, pytest.raises(winnow.NotFoundError, match="cannot write"):
        chat.save(tmp_path / "absent/chat")
    assert client.status().sequences == 0


def fill(client, tokens):
    cache = client.cache("wide", **WIDE)
    sequence = cache.create_sequence()
    x = np.random.default_rng(0).random((tokens, 8, 128), np.float32).astype("float16")
    for layer in range(8):
        cache.append([sequence], layer, x, x, lengths=[tokens])
    return sequence, x


def test_memory_does_not_grow_with_the_file(server, client, shared_memory, tmp_path):
    sequence, _ = fill(client, 8192)
    program = f"""
import re, winnow
peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
cache = winnow.connect({server.address!r}, shared_memory={shared_memory}).open_cache("wide")
before = peak()
cache.sequence({sequence.handle!r}).save("chat")
cache.load("chat").release()
print(peak() - before)"""
    kilobytes = int(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path))
    assert 1024 * kilobytes < (tmp_path / "chat").stat().st_size / 3
    (tmp_path / "chat").unlink()


def test_steps_wait_for_a_move_and_follow_it(client, shared_memory):
    rig = Rig(client)
    sequence, other = rig.sequence(5000), rig.sequence(5)
    handles, done = {sequence.handle}, threading.Event()

    def decode():
        while not done.is_set():
            rig.step([sequence], selection=winnow.DENSE)

    with (
        winnow.LocalServer(device="cpu", memory="64MiB") as far,
        winnow.connect(far.address, shared_memory=shared_memory) as target,
        ThreadPoolExecutor() as pool,
    ):
        decoding = pool.submit(decode)
        try:
            for place in (target, client, target):
                handles.add(sequence.move(place).handle)
                time.sleep(0.05)
        finally:
            done.set()
        decoding.result()
        assert len(handles) == 4
        assert (client.status().sequences, target.status().sequences) == (1, 1)
        assert same(sequence.read(), rig.held[sequence])
        assert target.open_cache(rig.cache.name).sequence(sequence.handle).length() > 5000
        rig.step([sequence, other])
        sequence.fork().release()
        sequence.release()
        assert target.status().pages_in_use == 0


def test_a_target_that_refuses_changes_nothing(client, start_server):
    sequence, x = fill(client, 512)
    handle = sequence.handle
    with winnow.connect(start_server(memory="8MiB").address) as target:
        with pytest.raises(winnow.ResourceExhaustedError, match="stays where it was"):
            sequence.move(target)
        assert (target.status().sequences, target.status().pages_in_use) == (0, 0)
        target.delete_cache("wide")
        target.cache("wide", **WIDE | {"layers": 2})
        with pytest.raises(winnow.InvalidArgumentError, match="layers: 8 -> 2"):
            sequence.move(target)
    assert sequence.handle == handle
    assert same(sequence.read(7), (x, x))


@pytest.mark.parametrize("fault", ["source dies", "target dies", "another client writes"])
def test_a_fault_in_the_middle_of_a_move(start_server, fault):
    servers = [start_server(memory="512MiB") for _ in range(2)]
    source, target = (winnow.connect(one.address, retry_for=0.2) for one in servers)
    sequence, x = fill(source, 8192)
    with ThreadPoolExecutor() as pool:
        move = pool.submit(sequence.move, target)
        await_pages(target, lambda pages: pages > 0)
        if fault == "another client writes":
            other = winnow.connect(servers[0].address).open_cache("wide")
            other.append([other.sequence(sequence.handle)], 0, x[:1], x[:1])
        else:
            servers[fault == "target dies"].process.kill()
        expected = {
            "source dies": winnow.SequenceLostError,
            "target dies": winnow.UnavailableError,
        }.get(fault, winnow.FailedPreconditionError)
        with pytest.raises(expected):
            move.result()
    if fault != "source dies":
        assert same(sequence.read(7), (x, x))
    if fault != "target dies":
        assert target.status().pages_in_use == 0


def test_a_copy_whose_client_died_ends_with_its_lease(start_server):
    servers = [start_server(memory="512MiB", lease="1s") for _ in range(2)]
    source, target = (winnow.connect(one.address) for one in servers)
    sequence, x = fill(source, 8192)
    program = f"""
import winnow
cache = winnow.connect({servers[0].address!r}).open_cache("wide")
cache.sequence({sequence.handle!r}).move(winnow.connect({servers[1].address!r}))"""
    with subprocess.Popen([sys.executable, "-c", program]) as mover:
        await_pages(target, lambda pages: pages > 0)
        mover.kill()
    await_pages(target, lambda pages: pages == 0)
    assert same(sequence.read(7), (x, x))
