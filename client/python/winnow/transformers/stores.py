"""An attachment's options, and the stores that they make."""

from typing import Any

import torch

from winnow._arrays import integer, reals
from winnow.client import Client
from winnow.errors import InvalidArgumentError
from winnow.transformers.layout import Kind, Layout
from winnow.transformers.local_store import LocalStore
from winnow.transformers.server_store import ServerStore
from winnow.transformers.shelf import Shelf
from winnow.transformers.store import Store

_LOCAL_OPTIONS = ("representation", "block_size", "fp8")
_SERVER_OPTIONS = ("host", "hot_tokens")
_OPTIONS = (*_LOCAL_OPTIONS, *_SERVER_OPTIONS, "rollback", "channel_scales")
_DEFAULT_ROLLBACK = 256


class Stores:
    """Opens them for each new cache. Its `channel_scales` are those that were given, or found."""

    def __init__(self, client: Client | None, options: dict[str, Any]) -> None:
        if not isinstance(client, Client | None):
            raise InvalidArgumentError(
                f"client is {client!r}, and must be a winnow.Client or None. "
                "Pass a selection as selection=..."
            )
        if unknown := options.keys() - _OPTIONS:
            raise InvalidArgumentError(
                f"attach has no option {min(unknown)!r}, and takes {', '.join(_OPTIONS)}"
            )
        if client is None and (needy := [name for name in _SERVER_OPTIONS if options.get(name)]):
            raise InvalidArgumentError(
                f"{needy[0]} needs a client, since only a server has a host tier"
            )
        self._client = client
        self._options = {name: value for name, value in options.items() if value is not None}
        self.rollback = integer(self._options.get("rollback", _DEFAULT_ROLLBACK), "rollback")
        if self.rollback < 0:
            raise InvalidArgumentError(f"rollback is {self.rollback}, and must be at least 0")
        self.channel_scales: Any = self._options.pop("channel_scales", None)
        self.fp8 = bool(options.get("fp8"))

    @property
    def lack_scales(self) -> bool:
        sketched = self._options.get("representation", "sketch") == "sketch"
        return sketched and self.channel_scales is None

    def open(self, layout: Layout) -> dict[Kind, Shelf]:
        """Empty shelves, one for each kind of layer."""
        kinds = [layer.kind for layer in layout.appending]
        if self.channel_scales is not None and len(self.channel_scales) != len(kinds):
            raise InvalidArgumentError(
                f"channel_scales has {len(self.channel_scales)} entries, "
                f"and must have one for each of the {len(kinds)} layers"
            )
        return {
            kind: Shelf(self._store(layout.model_type, kind, kinds), self.rollback)
            for kind in dict.fromkeys(kinds)
        }

    def _store(self, name: str, kind: Kind, kinds: list[Kind]) -> Store:
        scales = None
        if self.channel_scales is not None:
            own = (x for x, other in zip(self.channel_scales, kinds, strict=True) if other == kind)
            scales = torch.stack([torch.from_numpy(reals(x, "channel_scales")) for x in own])
        if self._client is not None:
            return ServerStore(self._client, name, kind, kinds.count(kind), scales, **self._options)
        options = {name: value for name, value in self._options.items() if name in _LOCAL_OPTIONS}
        return LocalStore(kind, kinds.count(kind), scales, **options)
