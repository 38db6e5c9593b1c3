"""What calls return. Arrays are of the kind, and on the device, of those that were passed in."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from winnow import _native
from winnow._arrays import Array, Kind, is_torch


@dataclass(frozen=True)
class Result:
    """The outcome of attention.

    Attributes:
        output: [tokens, q_heads, value_dim]. Zero for a query that sees nothing.
        lse: float32 [tokens, q_heads], the natural log of the softmax's denominator. With
            sampling it is an estimate of the whole context's.
        blocks: With `return_blocks`, int32 [tokens, kv_heads, n]: ascending, padded with -1.
        bytes_read: The keys, values and representations read, counting each query token alone.
        dense_bytes: What dense attention would have read.
        compute_seconds: The device's time in the kernels that served this call.
        mass: With `return_mass`, float32 [tokens, q_heads]: the estimated share of each head's
            attention that was read.
        bytes_fetched: The keys and values that came from host memory.
        tokens: With `return_tokens`, int32 [tokens, kv_heads, n]: ascending, padded with -1.
        weights: And in float32, what each one's exp(logit) was multiplied by. 0 for padding.
    """

    output: Array
    lse: Array
    blocks: Array | None
    bytes_read: int
    dense_bytes: int
    compute_seconds: float
    mass: Array | None
    bytes_fetched: int = 0
    tokens: Array | None = None
    weights: Array | None = None


class Scores(NamedTuple):
    """Attention reads, for each token and KV head, the `counts[token]` blocks that score highest.

    With `method="sample"` there is a score per token, its priority, and each stripe draws its
    `counts[token]` highest that are finite.

    Attributes:
        scores: float32 [tokens, kv_heads, blocks or tokens]. +inf for one that is always read,
            -inf for one that the token cannot see.
        counts: int32 [tokens].
    """

    scores: Array
    counts: Array


@dataclass(frozen=True)
class Representations:
    """What selection knows of a layer's keys. Fields of other representations are None.

    A unit is 64 keys for `sketch`, and a block otherwise. Only complete units are represented.

    Attributes:
        start: The first token covered: 0, unless a window has freed older ones.
        means: `sketch` and `mean`: [units, kv_heads, head_dim].
        signs: `sketch`: uint8 [tokens, kv_heads, head_dim / 8], least significant bit first.
        magnitudes: `sketch`: float32 [tokens, kv_heads].
        minima: `min_max`: [units, kv_heads, head_dim].
        maxima: Likewise.
    """

    start: int
    means: Array | None
    signs: Array | None
    magnitudes: Array | None
    minima: Array | None
    maxima: Array | None


class TopK(NamedTuple):
    """The best scores of each segment.

    Attributes:
        values: The scores.
        indices: int32, into the scores that were passed in.
        offsets: int32 [segments + 1], where each segment's results lie in the other two.
    """

    values: Array
    indices: Array
    offsets: Array


@dataclass(frozen=True)
class CacheSpec:
    """The arguments of `Client.cache` but `channel_scales`, with their defaults filled in."""

    layers: int
    kv_heads: int
    head_dim: int
    dtype: str
    value_dim: int
    block_size: int
    representation: str
    value_in_key: bool
    window: int | None
    rollback: int | None
    fp8: bool
    host: bool = False
    hot_tokens: int | None = None


@dataclass(frozen=True)
class CacheInfo:
    """A cache, how many sequences it holds, and the memory that a token takes in all its layers.

    Attributes:
        channel_scales: From `Cache.describe`, for `sketch`: float32 [layers, kv_heads, head_dim],
            those in use. In a fleet, each node learns its own, and these are the first one's.
    """

    name: str
    spec: CacheSpec
    sequences: int
    bytes_per_token: int
    host_bytes_per_token: int = 0
    channel_scales: Array | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class SequenceInfo:
    """A sequence's cache, its length in each layer, its lease, and the length reserved."""

    cache: str
    lengths: list[int]
    lease_seconds: float
    reserved: int = 0


@dataclass(frozen=True)
class SequenceSummary:
    """What an admin sees of a sequence. Its `id` is no handle, and serves only to evict it."""

    id: str
    node: str
    tenant: str
    cache: str
    tokens: int
    reserved: int
    idle_seconds: float
    lease_seconds: float


@dataclass(frozen=True)
class Status:
    """The server. For admission control, compare `free_bytes` with a cache's `bytes_per_token`.

    Attributes:
        allocated_bytes: What `Client.allocate_pages` has taken.
        compute_seconds: The device's time in launches, since the server started.
        sparse_read_bytes: What the queries that have a budget have read since then.
        sparse_dense_bytes: What dense attention would have read for them.
    """

    version: str
    device: str
    device_name: str
    total_bytes: int
    free_bytes: int
    pages_in_use: int
    caches: int
    sequences: int
    host_total_bytes: int = 0
    host_free_bytes: int = 0
    draining: bool = False
    allocated_bytes: int = 0
    compute_seconds: float = 0
    sparse_read_bytes: int = 0
    sparse_dense_bytes: int = 0


@dataclass(frozen=True)
class Node:
    """One server of a client: its status, or else why there is none."""

    address: str
    status: Status | None
    error: str


def to_result(native: _native.AttentionResult, kind: Kind, out: Array | None) -> Result:
    """As `from_native`, which is too slow for every step."""
    if out is None:
        out = kind(native.output)
    else:
        (out.detach() if is_torch(out) else out)[...] = Kind.of(out)(native.output)
    return Result(
        out,
        kind(native.lse),
        kind(native.blocks),
        native.bytes_read,
        native.dense_bytes,
        native.compute_seconds,
        kind(native.mass),
        native.bytes_fetched,
        kind(native.tokens),
        kind(native.weights),
    )


_Record = TypeVar("_Record")


def from_native(record: type[_Record], native: object, kind: Kind | None = None) -> _Record:
    """Fills one of the classes above from the extension's twin of it."""
    values = {}
    for name in record.__annotations__:
        value: Any = getattr(native, name)
        if isinstance(value, _native.Tensor):
            value = (kind or Kind())(value)
        elif isinstance(value, _native.CacheSpec):
            value = from_native(CacheSpec, value)
        elif isinstance(value, _native.ServerStatus):
            value = from_native(Status, value)
        elif isinstance(value, _native.DType | _native.Representation):
            value = value.name
        values[name] = value
    return record(**values)
