"""What users put under "winnow" in `--additional-config`."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from vllm.config import VllmConfig

from winnow import paged
from winnow.client import Tls
from winnow.errors import InvalidArgumentError
from winnow.selection import Prefill, Selection

_NAMES = [*(field.name for field in dataclasses.fields(Selection)), "prefill", "server"]
_SERVER_NAMES = [
    "address",
    "shared_memory",
    "timeout",
    "retry_for",
    "keepalive",
    "token_file",
    "tls",
]


class Settings(NamedTuple):
    selection: Selection
    prefill: Prefill | None
    server: dict[str, Any] | None  # The arguments of `winnow.connect`.


def read_settings(config: VllmConfig) -> Settings:
    given = _checked_object(config.additional_config.get("winnow", {}), "winnow", _NAMES)
    _check_flags(given, "shared", "dense")
    server = _read_server(given.pop("server", None))
    prefill = _read_prefill(given.pop("prefill", None))
    selection = Selection(**given)

    # The library knows the limits, and checks them when it plans.
    page = paged.allocate(1, kv_heads=1, head_dim=8, channel_scales=None, device="cpu")
    padding: Any = [[0]], [0], [0, 0]
    paged.plan(page, *padding, q_heads=1, selection=selection, prompts=padding[1], prefill=prefill)
    return Settings(selection, prefill, server)


def _read_prefill(given: Any) -> Prefill | None:
    if given is None or isinstance(given, bool):
        return Prefill() if given else None
    if isinstance(given, dict):
        return Prefill(**_checked_object(given, "prefill", ["mass"]))
    return Prefill(given)


def _read_server(given: Any) -> dict[str, Any] | None:
    """vLLM logs its settings, so a token comes from a file."""
    if given is None:
        return None
    given = given if isinstance(given, dict) else {"address": given}
    server = _checked_object(given, "server", _SERVER_NAMES)
    if not isinstance(address := server.get("address"), str) or "," in address:
        raise InvalidArgumentError(f"the server's address is {address!r}, and must be one address")
    _check_flags(server, "shared_memory")
    if isinstance(tls := server.get("tls", False), dict):
        names = [field.name for field in dataclasses.fields(Tls)]
        server["tls"] = Tls(**_checked_object(tls, "tls", names))
    else:
        _check_flags(server, "tls")
    if token_file := server.pop("token_file", None):
        server["token"] = Path(token_file).read_text(encoding="utf-8-sig")
    return server


def _check_flags(given: dict[str, Any], *names: str) -> None:
    for name in names:
        if not isinstance(flag := given.get(name, False), bool):
            raise InvalidArgumentError(f"{name} is {flag!r}, and must be true or false")


def _checked_object(given: object, name: str, known: Collection[str]) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InvalidArgumentError(f"{name} is {given!r}, and must be a JSON object")
    if unknown := [key for key in given if key not in known]:
        raise InvalidArgumentError(
            f"{name} has no setting {unknown[0]!r}. Its settings are {', '.join(known)}"
        )
    return dict(given)
