"""A model's KV cache on the server, and attention over it."""

import os

from winnow import _native
from winnow._arrays import Array, Kind, floats, integer, per_item, real
from winnow._batch import Batch, Integers, Selections, Sequences, listed
from winnow.calls import Calls
from winnow.future import Future
from winnow.results import CacheInfo, CacheSpec, Result, Scores, from_native, to_result
from winnow.sequence import Sequence


class Cache(Calls[None, Result]):
    """Sequences of one shape. Get one from `Client.cache`.

    Calls take ragged batches, and land whole or not at all on each node. q is [tokens, q_heads,
    head_dim], k is [tokens, kv_heads, head_dim] and v is [tokens, kv_heads, value_dim], in the
    cache's dtype and of any size. `lengths` splits the tokens among the sequences; by default each
    has one. `layer` and `selection` are one value, or one per sequence.

    Attributes:
        name: The name that it was declared with.
        spec: Its shape.
        submit: Its `append`, `step` and `attend` take the same arguments, and return a `Future`.
    """

    def __init__(self, client: _native.Client, native: _native.Cache) -> None:
        self._client = client
        self._native = native
        self.name = native.name
        spec = from_native(CacheSpec, native.spec)
        super().__init__(
            spec, (native.append, native.step, native.attend), lambda _: None, to_result
        )
        self.submit: Calls[Future[None], Future[Result]] = Calls(
            spec,
            (native.append_async, native.step_async, native.attend_async),
            lambda sent: Future(sent, lambda _: None),
            lambda sent, kind, out: Future(sent, lambda done: to_result(done, kind, out)),
        )

    def describe(self) -> CacheInfo:
        """Asks the server about this cache."""
        return from_native(CacheInfo, self._native.describe())

    def create_sequence(self, *, lease: float | None = None, reserve: int = 0) -> Sequence:
        """An empty sequence, on the node with the most room.

        It outlives its last holder by `lease` seconds, and starts with `Sequence.reserve(reserve)`.
        """
        return self.create_sequences(1, lease=lease, reserve=reserve)[0]

    def create_sequences(
        self, count: int, *, lease: float | None = None, reserve: int = 0
    ) -> list[Sequence]:
        """Several empty sequences: all of them, or none."""
        natives = self._native.create_sequences(
            integer(count, "count"), real(lease, "lease"), integer(reserve, "reserve")
        )
        return [Sequence(native) for native in natives]

    def sequence(self, handle: str) -> Sequence:
        """Adopts the sequence with this handle, which another process may have made."""
        return Sequence(self._native.adopt_sequence(str(handle).strip()))

    def load(self, path: str | os.PathLike[str], *, lease: float | None = None) -> Sequence:
        """A new sequence from `Sequence.save`'s file. After an error, nothing of it is left.

        The cache must match the saved one, but for how it stores and represents its blocks.
        """
        return Sequence(self._native.load_sequence(os.fspath(path), real(lease, "lease")))

    def fork(self, sequences: Sequences, lengths: Integers | None = None) -> list[Sequence]:
        """`Sequence.fork` for many at once. A sequence may appear several times."""
        parents = listed(sequences, Sequence, "sequences")
        forks = self._client.fork(_cuts(parents, lengths))
        return [Sequence(fork, parent._kind) for fork, parent in zip(forks, parents, strict=True)]

    def truncate(self, sequences: Sequences, lengths: Integers) -> None:
        """`Sequence.truncate` for many at once."""
        self._client.truncate(_cuts(listed(sequences, Sequence, "sequences"), lengths))

    def reserve(self, sequences: Sequences, lengths: Integers) -> None:
        """`Sequence.reserve` for many at once."""
        self._client.reserve(_cuts(listed(sequences, Sequence, "sequences"), lengths))

    def release(self, sequences: Sequences) -> None:
        """`Sequence.release` for many at once."""
        self._client.release([one._native for one in listed(sequences, Sequence, "sequences")])

    def score(
        self,
        sequences: Sequences,
        layer: Integers,
        q: Array,
        *,
        lengths: Integers | None = None,
        selection: Selections = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        positions: Integers | None = None,
        causal: bool = True,
    ) -> Scores:
        """The scores by which `attend` would choose what to read, given the same arguments.

        They are those of blocks, unless the selection names the method "sample".
        """
        batch = Batch(sequences, layer, lengths, selection)
        options = batch.options(scale=scale, soft_cap=soft_cap, causal=causal, positions=positions)
        return from_native(
            Scores, self._native.score(batch.items(), floats(q, "q"), options), Kind.of(q)
        )


def _cuts(sequences: list[Sequence], lengths: Integers | None) -> list[_native.Cut]:
    count = len(sequences)
    each = [None] * count if lengths is None else per_item(lengths, "lengths", count)
    return [_native.Cut(one._native, length) for one, length in zip(sequences, each, strict=True)]
