"""The client in a process that forks, gets signals, exits or is killed."""

import stat
import subprocess
import sys
from pathlib import Path

import pytest

import winnow
from harness import Rig, eventually, python, running


@pytest.fixture
def connect(start, shared_memory):
    """The server, and the code that connects a program to it."""
    server = start(memory="512MiB")
    return server, f"winnow.connect({server.address!r}, shared_memory={shared_memory})"


def test_a_forked_child_gets_an_error_and_harms_nothing(connect):
    _, client = connect
    program = f"""
    import warnings
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    local, rig = winnow.LocalServer(device="cpu"), Rig({client})
    sequence, stored = rig.sequence(100), rig.client.ops.store(np.ones(3))
    q = rig.q(1)
    future = rig.cache.submit.attend([sequence], 0, q, return_blocks=True)
    uses = [future.result, lambda: rig.step([sequence]), rig.client.status, rig.client.nodes]
    uses += [sequence.release, lambda: sequence.move(rig.client), lambda: {client}]
    if os.fork() == 0:
        for use in uses:
            try:
                use()
            except winnow.FailedPreconditionError as error:
                print("forked" in str(error))
        rig.client.close()
        local.stop()
        del rig, sequence, stored, future, uses, use
        sys.exit()
    assert os.wait()[1] == 0
    rig.check(future.result(), [sequence], q, [1])
    rig.step([sequence])
    print(rig.client.ops.softmax(stored).sum(), local.process.poll(), local.stop())
    """
    assert python(program).split() == ["True"] * 7 + ["1.0", "None", "0"]


def test_a_child_that_is_forked_before_connecting_works(connect):
    program = f"""
    if os.fork() == 0:
        print({connect[1]}.status().sequences)
    else:
        os.wait()
    """
    assert python(program) == "0\n"


def test_python_exits_with_daemon_threads_in_calls(connect):
    program = f"""
    import threading
    def decode(rig):
        sequence, q = rig.sequence(3000), rig.q(1)
        while True:
            rig.cache.attend([sequence], 0, q)
    for _ in range(3):
        threading.Thread(target=decode, args=[Rig({connect[1]})], daemon=True).start()
    time.sleep(0.3)
    print("done")
    """
    for _ in range(3):
        assert python(program) == "done\n"


@pytest.mark.parametrize("submitted", [False, True])
def test_a_signal_handler_may_release_the_sequence_of_a_call(connect, submitted):
    server, client = connect
    program = f"""
    rig = Rig({client})
    sequence, arrays = rig.sequence(10), (rig.q(1), *rig.kv(1))
    def handler(*_):
        os.kill({server.process.pid}, signal.SIGCONT)
        sequence.release()
        print("released")
    signal.signal(signal.SIGALRM, handler)
    os.kill({server.process.pid}, signal.SIGSTOP)
    time.sleep(0.2)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with contextlib.suppress(winnow.SequenceLostError):
        if {submitted}:
            rig.cache.submit.step([sequence], 0, *arrays).result()
        else:
            rig.cache.step([sequence], 0, *arrays)
    print(rig.client.status().sequences)
    """
    assert python(program).split() == ["released", "0"]


def test_a_signal_handler_cannot_wait_for_the_call_that_it_interrupted(connect):
    server, client = connect
    program = f"""
    rig = Rig({client})
    sequence = rig.sequence(10)
    def handler(*_):
        try:
            sequence.fork()
        except winnow.FailedPreconditionError as error:
            print(error)
        os.kill({server.process.pid}, signal.SIGCONT)
    signal.signal(signal.SIGALRM, handler)
    os.kill({server.process.pid}, signal.SIGSTOP)
    time.sleep(0.2)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    rig.cache.submit.append([sequence], 0, *rig.kv(1)).result()
    print(sequence.length())
    """
    assert (
        python(program) == "a signal handler cannot wait for the call that it has interrupted\n11\n"
    )


def test_ctrl_c_stops_a_load_and_frees_its_pages(connect, tmp_path):
    server, client = connect
    rig = Rig(winnow.connect(server.address))
    with rig.sequence(2**18) as sequence:
        sequence.save(tmp_path / "chat")
    program = f"""
    client = {client}
    cache, pages = client.open_cache({rig.cache.name!r}), []
    def interrupt_once_begun(*_):
        if used := client.status().pages_in_use:
            pages.append(used)
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.01)
    signal.signal(signal.SIGALRM, interrupt_once_begun)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    with contextlib.suppress(KeyboardInterrupt):
        cache.load("chat")
    print(pages[0] < 2**18 // 64, client.status().pages_in_use)
    """
    assert python(program, cwd=tmp_path) == "True 0\n"


def test_a_local_server_ends_with_its_owner():
    program = (
        "import winnow; print(winnow.LocalServer(device='cpu').process.pid, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(sys.executable, "-c", program, **pipes) as owner:
        process = Path("/proc", owner.stdout.readline().decode().strip())
        assert (process / "exe").exists()
    eventually(lambda: not (process / "exe").exists())


def test_saving_keeps_a_files_mode_and_its_links(start, tmp_path):
    rig = Rig(winnow.connect(start(max_sequences=1).address))
    sequence, matrix = rig.sequence(10), rig.client.ops.block_sparse.random((16, 16), 16, 1)
    (tmp_path / "link").symlink_to("private")
    for saved in (matrix, sequence):
        (tmp_path / "private").touch(0o600)
        saved.save(tmp_path / "link")
        assert (tmp_path / "link").is_symlink()
        assert stat.S_IMODE((tmp_path / "private").stat().st_mode) == 0o600
    sequence.release()
    assert rig.cache.load(tmp_path / "private").length() == 10
    assert sorted(one.name for one in tmp_path.iterdir()) == ["link", "private"]


def test_a_save_that_is_killed_leaves_nothing(start, tmp_path):
    server = start()
    rig = Rig(winnow.connect(server.address))
    sequence = rig.sequence(5000)
    (tmp_path / "chat").write_text("earlier")
    program = f"""
import resource, signal, winnow
cache = winnow.connect({server.address!r}).open_cache({rig.cache.name!r})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
cache.sequence({sequence.handle!r}).save("chat")"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode < 0
    assert [(one.name, one.read_text()) for one in tmp_path.iterdir()] == [("chat", "earlier")]


def test_what_is_too_large_is_refused_before_it_is_copied_or_read(connect, tmp_path):
    with (tmp_path / "wrong").open("wb") as file:
        file.truncate(2**36)
    program = f"""
    from types import SimpleNamespace
    rig = Rig({connect[1]})
    sequence = rig.sequence(10)
    huge = np.broadcast_to(np.float32(1), (2**27, 2, 64))
    itself = SimpleNamespace(process=SimpleNamespace(pid=os.getpid()))
    before = memory(itself, "VmHWM")
    for use in (
        lambda: rig.client.ops.softmax(huge),
        lambda: rig.cache.attend([sequence], 0, huge, lengths=len(huge)),
        lambda: rig.cache.step([sequence], 0, huge, huge, huge, lengths=len(huge)),
        lambda: rig.client.ops.block_sparse.load("wrong"),
        lambda: rig.cache.load("wrong"),
        lambda: winnow.connect("127.0.0.1:1", tls=winnow.Tls("wrong")),
    ):
        try:
            use()
        except winnow.WinnowError as error:
            print(type(error).__name__)
    print(memory(itself, "VmHWM") - before < 2**28)
    """
    expected = ["ResourceExhaustedError"] * 3 + ["InvalidArgumentError"] * 3 + ["True"]
    assert python(program, cwd=tmp_path).split() == expected
