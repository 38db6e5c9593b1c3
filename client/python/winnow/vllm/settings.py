"""What users put under "winnow" in `--additional-config`."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

from vllm.config import VllmConfig

from winnow import paged
from winnow.errors import InvalidArgumentError
from winnow.selection import Prefill, Selection

_NAMES = [*(field.name for field in dataclasses.fields(Selection)), "prefill"]


class Settings(NamedTuple):
    selection: Selection
    prefill: Prefill | None


def read_settings(config: VllmConfig) -> Settings:
    given = _checked_object(config.additional_config.get("winnow", {}), "winnow", _NAMES)
    for name in ("shared", "dense"):
        if not isinstance(flag := given.get(name, False), bool):
            raise InvalidArgumentError(f"{name} is {flag!r}, and must be true or false")
    prefill = _read_prefill(given.pop("prefill", None))
    selection = Selection(**given)

    # The library knows the limits, and checks them when it plans.
    page = paged.allocate(1, kv_heads=1, head_dim=8, channel_scales=None, device="cpu")
    padding: Any = [[0]], [0], [0, 0]
    paged.plan(page, *padding, q_heads=1, selection=selection, prompts=padding[1], prefill=prefill)
    return Settings(selection, prefill)


def _read_prefill(given: Any) -> Prefill | None:
    if given is None or isinstance(given, bool):
        return Prefill() if given else None
    if isinstance(given, dict):
        return Prefill(**_checked_object(given, "prefill", ["mass"]))
    return Prefill(given)


def _checked_object(given: object, name: str, known: Collection[str]) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InvalidArgumentError(f"{name} is {given!r}, and must be a JSON object")
    if unknown := [key for key in given if key not in known]:
        raise InvalidArgumentError(
            f"{name} has no setting {unknown[0]!r}. Its settings are {', '.join(known)}"
        )
    return dict(given)
