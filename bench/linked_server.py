"""Runs a server in this process. Import this before `winnow`.

A process can hold the protocol's messages only once. So the server is linked into a copy of the
client's extension, which takes the usual one's place.
"""

import contextlib
import ctypes
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_NAME = "winnow._native"
assert _NAME not in sys.modules
# Loading a kernel at its first launch can wait for a stream that is waiting for the server. So can
# a stream that shares a hardware queue with that one.
os.environ |= {"CUDA_MODULE_LOADING": "EAGER", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}

(_PATH,) = (Path(__file__).parent.parent / "build/bench").glob("_native.*.so")
_SPEC = importlib.util.spec_from_file_location(_NAME, _PATH)
assert _SPEC is not None
assert _SPEC.loader is not None
sys.modules[_NAME] = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(sys.modules[_NAME])


@contextlib.contextmanager
def serving(memory_bytes: int, gpu: int = 0) -> Iterator[str]:
    """Yields its address. A `gpu` of -1 is the CPU."""
    library = ctypes.CDLL(str(_PATH))
    library.StartLinkedServer.restype = ctypes.c_char_p
    try:
        address = library.StartLinkedServer(gpu, ctypes.c_int64(memory_bytes))
        if address is None:
            raise RuntimeError("the linked server did not start")
        yield address.decode()
    finally:
        library.StopLinkedServer()
