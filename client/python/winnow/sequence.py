"""A conversation's keys and values on the server."""

import os
from typing import TYPE_CHECKING, Self

from winnow import _native
from winnow._arrays import Array, Kind, integer
from winnow.errors import InvalidArgumentError
from winnow.results import Representations, SequenceInfo, from_native

if TYPE_CHECKING:
    from winnow.client import Client


class Sequence:
    """The keys and values of one conversation, in every layer.

    Its lease is renewed in the background while this object lives and its client is open. After
    that the server frees it when the lease ends. As a context manager, it is released on exit.
    """

    def __init__(self, native: _native.Sequence, kind: Kind | None = None) -> None:
        self._native = native
        self._kind = kind or Kind()  # Of the keys last written.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @property
    def handle(self) -> str:
        """A secret with which any process can adopt the sequence, through `Cache.sequence`."""
        return self._native.handle

    @property
    def node(self) -> str:
        """The address of its server."""
        return self._native.node

    @property
    def draining(self) -> bool:
        """Whether its server was draining when it last answered. If so, `move` it to keep it."""
        return self._native.draining

    def describe(self) -> SequenceInfo:
        """Asks the server, and so also catches up with what other processes have written."""
        return from_native(SequenceInfo, self._native.describe())

    def length(self, layer: int = 0) -> int:
        """The tokens in one layer. Asks the server, as `describe` does."""
        return self._native.length(integer(layer, "layer"))

    def fork(self, length: int | None = None) -> "Sequence":
        """A copy of the first `length` tokens, or of all. It shares pages until one side writes."""
        return Sequence(self._native.fork(integer(length, "length")), self._kind)

    def truncate(self, length: int) -> None:
        """Cuts every layer that is longer to `length` tokens."""
        self._native.truncate(integer(length, "length"))

    def reserve(self, length: int) -> None:
        """Sets pages aside, so that every layer can grow to `length` even in a full pool.

        This replaces any earlier reservation, so 0 gives the pages back.
        """
        self._native.reserve(integer(length, "length"))

    def renew(self) -> None:
        """Restarts the lease, as any other use does."""
        self._native.renew()

    def release(self) -> None:
        """Frees the sequence. Doing so again is no error."""
        self._native.release()

    def read(self, layer: int = 0, start: int = 0, stop: int | None = None) -> tuple[Array, Array]:
        """The stored k and v, as the kind of array last written. With `value_in_key`, v is None."""
        stored = self._native.read(
            integer(layer, "layer"), integer(start, "start"), integer(stop, "stop")
        )
        return self._kind(stored.k), self._kind(stored.v)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as it is now, for `Cache.load`. The file appears whole or not at all."""
        self._native.save(os.fspath(path))

    def move(self, target: "Client") -> Self:
        """Moves it to the cache of the same name on another server, which is declared if need be.

        Calls on it wait meanwhile. Afterwards it has a new handle, and calls on it go to `target`,
        through either cache. After an error it is where it was. If `target` has several nodes, it
        goes to the other one with the most room.
        """
        if not isinstance(native := getattr(target, "_native", None), _native.Client):
            raise InvalidArgumentError(f"target is {target!r}, and must be a Client")
        self._native.move(native)
        return self

    def representations(self, layer: int = 0) -> Representations:
        """What selection knows of one layer's keys."""
        native = self._native.read_representations(integer(layer, "layer"))
        return from_native(Representations, native, self._kind)
