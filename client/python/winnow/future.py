"""Calls that are in flight."""

import threading
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from winnow import _native

_Result = TypeVar("_Result")


class Future(Generic[_Result]):
    """A call from `Cache.submit`. Ask for its `result()`, or await it.

    Its arrays have been sent, and may be reused. It lands whether or not anyone waits for it.
    """

    def __init__(
        self,
        native: _native.AppendFuture | _native.AttentionFuture,
        convert: Callable[[Any], _Result],
    ) -> None:
        self._native = native
        self._convert = convert
        self._lock = threading.RLock()
        self._results: list[_Result] = []

    def done(self) -> bool:
        """Whether the server has answered."""
        return self._native.ready()

    def result(self) -> _Result:
        """Waits for the result, or raises the call's error. An `out` is filled now."""
        if not self._results:
            self._native.wait()
        with self._lock:
            if not self._results:
                self._results.append(self._convert(self._native.get()))
            return self._results[0]

    def __await__(self) -> Generator[Any, None, _Result]:
        if not self.done():
            import asyncio  # Slow to load, and whoever awaits has it already.

            # The thread leaves the result, so an await that is cancelled swallows no error.
            yield from asyncio.to_thread(self._native.wait).__await__()
        return self.result()
