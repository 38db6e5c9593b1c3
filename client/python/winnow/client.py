"""The connection to a server, or to a fleet of them."""

import os
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any, Self

from winnow import _native
from winnow._arrays import Array, dtype_name, integer, member, real, reals
from winnow.cache import Cache
from winnow.operators import Operators
from winnow.results import CacheInfo, Node, SequenceSummary, Status, from_native

if TYPE_CHECKING:
    from winnow.paged import RemotePages

DEFAULT_ADDRESS = "127.0.0.1:50051"
_CACHE_DTYPES = (_native.DType.float16, _native.DType.bfloat16, _native.DType.float32)


@dataclass(frozen=True)
class Tls:
    """PEM files for `connect`.

    Attributes:
        ca: The roots that the server's certificate must come from. The default is the system's.
        certificate: The client's own, for mutual TLS.
        key: Its private key.
        server_name: The name that the server's certificate must have, if not the address's host.
    """

    ca: str | os.PathLike[str] | None = None
    certificate: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None


class Client:
    """A connection to one server or several, from `connect`. Any number of threads may share it.

    Once a process has connected, a child that it forks gets an error from every call.
    """

    def __init__(self, native: _native.Client) -> None:
        self._native = native

    @property
    def ops(self) -> Operators:
        """Sparse operators, on the caller's own arrays. They keep to one node until it is lost."""
        return Operators(self._native.ops())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends all calls, and frees allocated pages. Sequences live on until their leases end."""
        self._native.close()

    def status(self) -> Status:
        """The server's device and free memory, or the sum of the nodes that answer."""
        return from_native(Status, self._native.status())

    def nodes(self) -> list[Node]:
        """Asks each node for its own status."""
        return [from_native(Node, native) for native in self._native.nodes()]

    def cache(
        self,
        name: str,
        *,
        layers: int,
        kv_heads: int,
        head_dim: int,
        dtype: object = "bfloat16",
        value_dim: int | None = None,
        block_size: int | None = None,
        representation: str = "sketch",
        value_in_key: bool = False,
        window: int | None = None,
        rollback: int | None = None,
        fp8: bool = False,
        host: bool = False,
        hot_tokens: int | None = None,
        channel_scales: Array | None = None,
    ) -> Cache:
        """Declares a cache. Declaring it again, with the same arguments, returns the same one.

        Args:
            name: Up to 256 bytes.
            layers: A model with several kinds of layer declares a cache for each.
            kv_heads: Up to 256.
            head_dim: A multiple of 8, up to 576.
            dtype: float16, bfloat16 or float32, as a name or a NumPy or PyTorch dtype.
            value_dim: A multiple of 8, up to 512. The default is head_dim.
            block_size: Tokens that are selected together: 16 (the default), 32, 64 or 128.
            representation: What is kept to score blocks by: "sketch", "mean" or "min_max".
            value_in_key: The value is the key's first value_dim channels, as in MLA.
            window: A query sees only this many tokens, its own included. Older pages are freed.
            rollback: With a window, how many tokens can always be truncated. The default is 256.
            fp8: Store k and v as 8-bit floats (e4m3). Both dims must be multiples of 16.
            host: Keep k and v in the server's `--host_memory`.
            hot_tokens: With `host`, how many of a layer's tokens the device keeps (default 4,096).
            channel_scales: For `sketch`, each layer's `paged.channel_scales`: [layers, kv_heads,
                head_dim], or a list of arrays. Without them, the cache learns its own.
        """
        spec = _native.CacheSpec(
            integer(layers, "layers"),
            integer(kv_heads, "kv_heads"),
            integer(head_dim, "head_dim"),
            member(_CACHE_DTYPES, dtype_name(dtype), "dtype"),
            integer(value_dim, "value_dim"),
            integer(block_size, "block_size"),
            member(_native.Representation, representation, "representation"),
            bool(value_in_key),
            integer(window, "window"),
            integer(rollback, "rollback"),
            bool(fp8),
            bool(host),
            integer(hot_tokens, "hot_tokens"),
        )
        if channel_scales is not None:
            scales = _stacked(channel_scales, "channel_scales")
            spec.set_channel_scales(scales.shape, scales.tobytes())
        return Cache(self._native, self._native.declare_cache(name, spec))

    def allocate_pages(self, count: int, **layer: Any) -> "RemotePages":
        """One layer's pages on the server, all zero, for the calls of `winnow.paged`.

        The arguments are those of `paged.allocate`, without `device`. It needs PyTorch.
        """
        from winnow.paged import RemotePages

        return RemotePages(self._native, count, **layer)

    def check(self) -> None:
        """Raises the first error in a call that a GPU has made on allocated pages, once.

        It sees the calls that have run, so call it once you have read their results. From an error
        until this has raised it, that GPU's calls give NaN and write nothing.
        """
        self._native.check()

    def open_cache(self, name: str) -> Cache:
        """A cache that has already been declared."""
        return Cache(self._native, self._native.open_cache(name))

    def caches(self) -> list[CacheInfo]:
        """All of the server's caches, in order of name."""
        return [from_native(CacheInfo, native) for native in self._native.list_caches()]

    def delete_cache(self, name: str, *, force: bool = False) -> None:
        """Deletes a cache if it exists. One that holds sequences needs `force`, and loses them."""
        self._native.delete_cache(name, bool(force))

    def sequences(
        self,
        *,
        tenant: str | None = None,
        cache: str | None = None,
        idle: float | None = None,
        limit: int = 0,
    ) -> list[SequenceSummary]:
        """For admins: the sequences that meet all these conditions, the longest first.

        `idle` is the least seconds since a sequence was in a batch. A `limit` of 0 is all.
        """
        natives = self._native.list_sequences(
            _filter([], tenant, cache, idle), integer(limit, "limit")
        )
        return [from_native(SequenceSummary, native) for native in natives]

    def evict(
        self,
        ids: str | Iterable[str] | None = None,
        *,
        tenant: str | None = None,
        cache: str | None = None,
        idle: float | None = None,
    ) -> int:
        """For admins: releases the sequences that meet all these conditions. Returns how many.

        An empty list of `ids` is a condition that none meets.
        """
        named = [] if ids is None else [ids] if isinstance(ids, str) else list(ids)
        if ids is not None and not named:
            return 0
        return self._native.evict(_filter(named, tenant, cache, idle))

    def drain(self, *, undo: bool = False) -> None:
        """For admins: makes this client's one node refuse new sequences, or accept them again."""
        self._native.drain(bool(undo))


def connect(
    address: str | Iterable[str] = DEFAULT_ADDRESS,
    *,
    timeout: float = 600,
    retry_for: float = 5,
    shared_memory: bool = False,
    max_in_flight: int = 4,
    keepalive: float = 10,
    token: str | None = None,
    tls: Tls | bool = False,
) -> Client:
    """Connects to a server or a fleet, or raises `UnavailableError` if no node answers.

    Args:
        address: HOST:PORT or unix:PATH, or several, as a list or with commas between. Each address
            of a DNS name is a node, and they may come and go.
        timeout: The longest that a call may take, in seconds.
        retry_for: How long a call keeps trying while the server cannot be reached, in seconds.
        shared_memory: Call through memory shared with the server, which must be on this host.
        max_in_flight: `Cache.submit` first waits for the oldest call if this many are in flight.
        keepalive: A server that stays silent for this many seconds, although it is pinged, cannot
            be reached.
        token: For a server with `--tokens`.
        tls: True trusts the system's roots.
    """
    if isinstance(address, str):
        address = [address] if address.startswith(("ipv4:", "ipv6:")) else address.split(",")
    files = Tls() if tls is True else tls
    return Client(
        _native.connect(
            [one.strip() for one in address if one.strip()],
            float(timeout),
            float(retry_for),
            bool(shared_memory),
            min(integer(max_in_flight, "max_in_flight"), 2**20),
            float(keepalive),
            (token or "").removeprefix("\ufeff"),
            _native.Tls(*(os.fspath(x or "") for x in astuple(files))) if files else None,
        )
    )


def _stacked(arrays: Array, name: str) -> Array:
    """As float32. NumPy cannot stack tensors that are on a GPU, or in bfloat16, by itself."""
    several = isinstance(arrays, list | tuple)
    return reals([reals(one, name) for one in arrays] if several else arrays, name)


def _filter(
    ids: list[str], tenant: str | None, cache: str | None, idle: float | None
) -> _native.SequenceFilter:
    return _native.SequenceFilter(ids, tenant, cache, real(idle, "idle"))
