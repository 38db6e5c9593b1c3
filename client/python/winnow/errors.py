"""What Winnow raises. A request that the server refuses changes nothing."""

from collections.abc import Iterable


class WinnowError(Exception):
    """The base of all of Winnow's errors.

    Attributes:
        items: Indices of the batch's sequences that were at fault, if it was only some.
        landed: If the batch spanned nodes, the indices of those on the nodes where it succeeded.
    """

    landed: tuple[int, ...] = ()

    def __init__(self, message: str, items: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.items = tuple(items)


class InvalidArgumentError(WinnowError, ValueError):
    """An argument has the wrong shape, dtype or value."""


class NotFoundError(WinnowError):
    """There is no such cache, sequence, stored object or file."""


class SequenceLostError(NotFoundError):
    """A sequence was released, outlived its lease or died with its server. Send it again."""


class AlreadyExistsError(WinnowError):
    """A cache of that name exists, with another spec."""


class FailedPreconditionError(WinnowError):
    """The request does not fit the present state, such as a write at the wrong position."""


class ResourceExhaustedError(WinnowError):
    """The pool or the queue is full, or the request is over a limit."""


class DeadlineExceededError(WinnowError, TimeoutError):
    """No answer came in time. A write may have landed: truncate to before it, and repeat it."""


class UnavailableError(WinnowError, ConnectionError):
    """The server is draining, stopping or lost. A write may have landed, as after a timeout."""


class NodeLostError(UnavailableError):
    """A server did not answer within `retry_for`. `items` are the sequences that were on it."""


class UnauthenticatedError(WinnowError):
    """The token is missing or unknown."""


class PermissionDeniedError(WinnowError):
    """The call needs an admin's token, or a file may not be used."""


_BY_GRPC_CODE: dict[int, type[WinnowError]] = {
    3: InvalidArgumentError,
    4: DeadlineExceededError,
    5: NotFoundError,
    6: AlreadyExistsError,
    7: PermissionDeniedError,
    8: ResourceExhaustedError,
    9: FailedPreconditionError,
    14: UnavailableError,
    16: UnauthenticatedError,
}


def from_status(
    code: int,
    message: bytes,
    items: list[int],
    sequence_lost: bool,
    node_lost: bool,
    landed: list[int],
) -> WinnowError:
    """The error for a status of the C++ client."""
    kind = _BY_GRPC_CODE.get(code, WinnowError)
    if sequence_lost or node_lost:
        kind = SequenceLostError if sequence_lost else NodeLostError
    error = kind(message.decode(errors="backslashreplace"), items)
    error.landed = tuple(landed)
    return error
