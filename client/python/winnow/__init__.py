"""Sparse retrieval attention. `winnow.paged` runs it in this process, and `connect` on a server."""

import importlib
import pkgutil
from types import ModuleType

from winnow.cache import Cache
from winnow.client import Client, Tls, connect
from winnow.errors import (
    AlreadyExistsError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NodeLostError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    SequenceLostError,
    UnauthenticatedError,
    UnavailableError,
    WinnowError,
)
from winnow.future import Future
from winnow.local import LocalServer
from winnow.operators import (
    BlockIndex,
    BlockMatrix,
    Clusters,
    Operators,
    Pattern,
    SparseAttention,
    StoredTensor,
)
from winnow.results import (
    CacheInfo,
    CacheSpec,
    Node,
    Representations,
    Result,
    Scores,
    SequenceInfo,
    SequenceSummary,
    Status,
    TopK,
)
from winnow.selection import DENSE, Prefill, Selection
from winnow.sequence import Sequence

# Stubs that are generated from the protocol lie in a folder `winnow/v1` of their own.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "DENSE",
    "AlreadyExistsError",
    "BlockIndex",
    "BlockMatrix",
    "Cache",
    "CacheInfo",
    "CacheSpec",
    "Client",
    "Clusters",
    "DeadlineExceededError",
    "FailedPreconditionError",
    "Future",
    "InvalidArgumentError",
    "LocalServer",
    "Node",
    "NodeLostError",
    "NotFoundError",
    "Operators",
    "Pattern",
    "PermissionDeniedError",
    "Prefill",
    "Representations",
    "ResourceExhaustedError",
    "Result",
    "Scores",
    "Selection",
    "Sequence",
    "SequenceInfo",
    "SequenceLostError",
    "SequenceSummary",
    "SparseAttention",
    "Status",
    "StoredTensor",
    "Tls",
    "TopK",
    "UnauthenticatedError",
    "UnavailableError",
    "WinnowError",
    "connect",
]


def __getattr__(name: str) -> ModuleType:
    """Loads the modules that need PyTorch on first use."""
    if name in ("paged", "transformers"):
        return importlib.import_module(f"winnow.{name}")
    raise AttributeError(f"module 'winnow' has no attribute {name!r}")
