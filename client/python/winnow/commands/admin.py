"""`winnow status`, `winnow sequences`, `winnow evict` and `winnow drain`"""

import dataclasses
import functools
import inspect
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

import winnow
from winnow.client import DEFAULT_ADDRESS
from winnow.commands.shared import describe_saving, read_text, table

_LOAD_SECONDS = 0.5
_NOTHING = "0 sequences"

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Tenant = Annotated[str | None, typer.Option(help="Only this tenant's.")]
CacheName = Annotated[str | None, typer.Option(help="Only those in this cache.")]
Idle = Annotated[float | None, typer.Option(help="Only those in no batch for this many seconds.")]


def _setting(name: str, text: str) -> Any:
    return typer.Option(envvar=f"WINNOW_{name}", help=text, rich_help_panel="Connection")


def _connect(
    *,
    server: Annotated[
        str, _setting("SERVER", "An address, a DNS name, or a list with commas.")
    ] = DEFAULT_ADDRESS,
    token_file: Annotated[Path | None, _setting("TOKEN_FILE", "A file with just a token.")] = None,
    tls: Annotated[bool, _setting("TLS", "Use TLS. The options below imply it.")] = False,
    tls_ca: Annotated[Path | None, _setting("TLS_CA", "The roots to trust.")] = None,
    tls_certificate: Annotated[Path | None, _setting("TLS_CERTIFICATE", "For mutual TLS.")] = None,
    tls_key: Annotated[Path | None, _setting("TLS_KEY", "Its private key.")] = None,
    tls_server_name: Annotated[
        str | None, _setting("TLS_SERVER_NAME", "The name in the server's certificate.")
    ] = None,
) -> winnow.Client:
    files = winnow.Tls(tls_ca, tls_certificate, tls_key, tls_server_name)
    return winnow.connect(
        server,
        retry_for=0,
        token=None if token_file is None else read_text(token_file, most_characters=8192),
        tls=files if tls or files != winnow.Tls() else False,
    )


def _with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options of `_connect`, in place of its first argument."""
    settings = inspect.signature(_connect).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def run(**options: Any) -> None:
        with _connect(**{name: options.pop(name) for name in settings}) as client:
            command(client, **options)

    run.__signature__ = inspect.Signature([*own, *settings.values()])  # type: ignore[attr-defined]
    run.__annotations__ = command.__annotations__ | _connect.__annotations__
    return run


def _print_json(records: Iterable[Any]) -> None:
    print(json.dumps([dataclasses.asdict(record) for record in records], indent=2))


def _used(total: int, free: int) -> str:
    return f"{(total - free) / 2**30:.2f} of {total / 2**30:.2f}"


def _fail_if_any_is_lost(nodes: Iterable[winnow.Node]) -> None:
    if errors := [node.error for node in nodes if node.status is None]:
        raise winnow.UnavailableError("; ".join(errors))


@_with_client
def status(client: winnow.Client, as_json: Json = False) -> None:
    """Show each node's state, memory and load, and the bytes that sparse attention has saved."""
    began, earlier = time.monotonic(), {node.address: node.status for node in client.nodes()}
    time.sleep(0 if as_json else _LOAD_SECONDS)
    nodes, seconds = client.nodes(), time.monotonic() - began
    header = ["node", "state", "version", "device", "GiB used", "host GiB used", "sequences"]
    rows = [[*header, "busy", "bytes saved"]]
    for node in nodes:
        if (s := node.status) is None:
            rows.append([node.address, "lost", *[""] * 7])
            continue
        memory = _used(s.total_bytes, s.free_bytes), _used(s.host_total_bytes, s.host_free_bytes)
        state = "draining" if s.draining else "serving"
        busy = (s.compute_seconds - (earlier.get(node.address) or s).compute_seconds) / seconds
        saved = describe_saving(s.sparse_read_bytes, s.sparse_dense_bytes)
        load = str(s.sequences), f"{min(max(busy, 0), 1):.0%}", saved
        rows.append([node.address, state, s.version, s.device, *memory, *load])
    _print_json(nodes) if as_json else print(table(rows))
    _fail_if_any_is_lost(nodes)


@_with_client
def sequences(
    client: winnow.Client,
    tenant: Tenant = None,
    cache: CacheName = None,
    idle: Idle = None,
    limit: Annotated[int, typer.Option(min=0, help="The most to list. 0 is all.")] = 0,
    as_json: Json = False,
) -> None:
    """List sequences, the longest first."""
    found = client.sequences(tenant=tenant, cache=cache, idle=idle, limit=limit)
    rows = [["id", "node", "tenant", "cache", "tokens", "reserved", "idle s", "lease s"]]
    for s in found:
        numbers = s.tokens, s.reserved, s.idle_seconds, s.lease_seconds
        # A name is a tenant's text, and must not steer the terminal.
        rows.append([s.id, s.node, s.tenant, repr(s.cache)[1:-1], *(f"{n:.0f}" for n in numbers)])
    _print_json(found) if as_json else print(table(rows))
    _fail_if_any_is_lost(client.nodes())


@_with_client
def evict(
    client: winnow.Client,
    ids: Annotated[list[str] | None, typer.Argument(help="From `winnow sequences`.")] = None,
    tenant: Tenant = None,
    cache: CacheName = None,
    idle: Idle = None,
) -> None:
    """Release the sequences that meet all the conditions. Their holders find them lost."""
    print(f"evicted {client.evict(ids or None, tenant=tenant, cache=cache, idle=idle)}")
    _fail_if_any_is_lost(client.nodes())


@_with_client
def drain(
    client: winnow.Client,
    undo: Annotated[bool, typer.Option("--undo", help="Accept new sequences again.")] = False,
    wait: Annotated[
        float, typer.Option(min=0, help="Fail unless it is empty within this many seconds.")
    ] = 0,
) -> None:
    """Make one node refuse new sequences, while it serves those that it has."""
    client.drain(undo=undo)
    deadline = time.monotonic() + wait
    while (left := _held(client.status())) != _NOTHING and time.monotonic() < deadline:
        time.sleep(0.25)
    if left != _NOTHING and wait > 0:
        raise winnow.DeadlineExceededError(f"{left} are left after {wait:g} seconds")
    print(f"{'serving' if undo else 'draining'}, with {left}")


def _held(status: winnow.Status) -> str:
    pages = f" and {status.allocated_bytes} bytes of pages" if status.allocated_bytes else ""
    return f"{status.sequences} sequences{pages}"
