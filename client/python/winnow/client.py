"""The connection to a server."""

from typing import Self

from winnow import _native
from winnow._arrays import dtype_name, integer, member
from winnow.cache import Cache
from winnow.operators import Operators
from winnow.results import CacheInfo, Status, from_native

DEFAULT_ADDRESS = "127.0.0.1:50051"
_CACHE_DTYPES = (_native.DType.float16, _native.DType.bfloat16, _native.DType.float32)


class Client:
    """A connection to a server, from `connect`. Any number of threads may share it.

    Attributes:
        ops: Sparse operators, on the caller's own arrays.
    """

    def __init__(self, native: _native.Client) -> None:
        self._native = native
        self.ops = Operators(native.ops())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends all calls. Sequences that were not released live on until their leases end."""
        self._native.close()

    def status(self) -> Status:
        """The server's device and free memory."""
        return from_native(Status, self._native.status())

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
        return Cache(self._native, self._native.declare_cache(name, spec))

    def open_cache(self, name: str) -> Cache:
        """A cache that has already been declared."""
        return Cache(self._native, self._native.open_cache(name))

    def caches(self) -> list[CacheInfo]:
        """All of the server's caches, in order of name."""
        return [from_native(CacheInfo, native) for native in self._native.list_caches()]

    def delete_cache(self, name: str, *, force: bool = False) -> None:
        """Deletes a cache if it exists. One that holds sequences needs `force`, and loses them."""
        self._native.delete_cache(name, bool(force))


def connect(
    address: str = DEFAULT_ADDRESS,
    *,
    timeout: float = 600,
    retry_for: float = 5,
    shared_memory: bool = False,
    max_in_flight: int = 4,
) -> Client:
    """Connects to a server, or raises `UnavailableError`.

    Args:
        address: HOST:PORT or unix:PATH.
        timeout: The longest that a call may take, in seconds.
        retry_for: How long a call keeps trying while the server cannot be reached, in seconds.
        shared_memory: Call through memory shared with the server, which must be on this host.
        max_in_flight: `Cache.submit` first waits for the oldest call if this many are in flight.
    """
    most = min(integer(max_in_flight, "max_in_flight"), 2**20)
    return Client(
        _native.connect(
            address.strip(), float(timeout), float(retry_for), bool(shared_memory), most
        )
    )
