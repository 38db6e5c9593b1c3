"""Winnow's Python client: sparse retrieval attention, served.

Start with `connect`.
"""

from winnow.cache import Cache
from winnow.client import Client, connect
from winnow.errors import (
    AlreadyExistsError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    SequenceLostError,
    UnavailableError,
    WinnowError,
)
from winnow.local import LocalServer
from winnow.operators import Operators
from winnow.results import (
    CacheInfo,
    CacheSpec,
    Representations,
    Result,
    Scores,
    SequenceInfo,
    Status,
    TopK,
)
from winnow.selection import DENSE, Selection
from winnow.sequence import Sequence

__all__ = [
    "DENSE",
    "AlreadyExistsError",
    "Cache",
    "CacheInfo",
    "CacheSpec",
    "Client",
    "DeadlineExceededError",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "LocalServer",
    "NotFoundError",
    "Operators",
    "Representations",
    "ResourceExhaustedError",
    "Result",
    "Scores",
    "Selection",
    "Sequence",
    "SequenceInfo",
    "SequenceLostError",
    "Status",
    "TopK",
    "UnavailableError",
    "WinnowError",
    "connect",
]
