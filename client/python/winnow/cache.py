"""A model's KV cache on the server, and attention over it."""

from collections.abc import Callable
from dataclasses import replace

from winnow import _native
from winnow._arrays import Array, Kind, floats, integer, is_torch, per_item, real
from winnow._batch import Batch, Integers, Selections, Sequences, check_out, listed
from winnow.results import CacheInfo, CacheSpec, Result, Scores, from_native
from winnow.sequence import Sequence


class Cache:
    """Sequences of one shape. Get one from `Client.cache`.

    Calls take ragged batches, and land whole or not at all. q is [tokens, q_heads, head_dim], k is
    [tokens, kv_heads, head_dim] and v is [tokens, kv_heads, value_dim], in the cache's dtype and of
    any size. `lengths` splits the tokens among the sequences; by default each has one. `layer` and
    `selection` are one value, or one per sequence.

    Attributes:
        name: The name that it was declared with.
        spec: Its shape.
    """

    def __init__(self, client: _native.Client, native: _native.Cache) -> None:
        self._client = client
        self._native = native
        self.name = native.name
        self.spec = from_native(CacheSpec, native.spec)

    def describe(self) -> CacheInfo:
        """Asks the server about this cache."""
        return from_native(CacheInfo, self._native.describe())

    def create_sequence(self, *, lease: float | None = None) -> Sequence:
        """An empty sequence, which outlives its last holder by `lease` seconds."""
        return self.create_sequences(1, lease=lease)[0]

    def create_sequences(self, count: int, *, lease: float | None = None) -> list[Sequence]:
        """Several empty sequences, in one call."""
        natives = self._native.create_sequences(integer(count, "count"), real(lease, "lease"))
        return [Sequence(native) for native in natives]

    def sequence(self, handle: str) -> Sequence:
        """Adopts the sequence with this handle, which another process may have made."""
        return Sequence(self._native.adopt_sequence(str(handle).strip()))

    def fork(self, sequences: Sequences, lengths: Integers | None = None) -> list[Sequence]:
        """`Sequence.fork` for many at once. A sequence may appear several times."""
        parents = listed(sequences, Sequence, "sequences")
        forks = self._client.fork(_cuts(parents, lengths))
        return [Sequence(fork, parent._kind) for fork, parent in zip(forks, parents, strict=True)]

    def truncate(self, sequences: Sequences, lengths: Integers) -> None:
        """`Sequence.truncate` for many at once."""
        self._client.truncate(_cuts(listed(sequences, Sequence, "sequences"), lengths))

    def release(self, sequences: Sequences) -> None:
        """`Sequence.release` for many at once."""
        self._client.release([one._native for one in listed(sequences, Sequence, "sequences")])

    def append(
        self,
        sequences: Sequences,
        layer: Integers,
        k: Array,
        v: Array | None = None,
        *,
        lengths: Integers | None = None,
        positions: Integers | None = None,
    ) -> None:
        """Stores keys and values. With `value_in_key` there is no v.

        `positions`, per token or the first of each sequence, says where the caller believes that
        they go. The server refuses them if that is not the end of the layer.
        """
        batch = Batch(sequences, layer, lengths)
        self._native.append(batch.items(positions), floats(k, "k"), _values(v))
        batch.note_written(k)

    def step(
        self,
        sequences: Sequences,
        layer: Integers,
        q: Array,
        k: Array,
        v: Array | None = None,
        *,
        lengths: Integers | None = None,
        selection: Selections = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        sink_logits: Array | None = None,
        positions: Integers | None = None,
        causal: bool = True,
        blocks: Array | None = None,
        tokens: Array | None = None,
        return_blocks: bool = False,
        return_mass: bool = False,
        out: Array | None = None,
    ) -> Result:
        """Appends k and v, then attends with their tokens' queries. See `append` and `attend`."""
        batch = Batch(sequences, layer, lengths, selection)
        options = batch.options(
            scale=scale,
            soft_cap=soft_cap,
            causal=causal,
            sink_logits=sink_logits,
            blocks=blocks,
            tokens=tokens,
            return_blocks=return_blocks,
            return_mass=return_mass,
        )
        items, keys, values = batch.items(positions), floats(k, "k"), _values(v)
        result = self._run(q, out, lambda q: self._native.step(items, q, keys, values, options))
        batch.note_written(k)
        return result

    def attend(
        self,
        sequences: Sequences,
        layer: Integers,
        q: Array,
        *,
        lengths: Integers | None = None,
        selection: Selections = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        sink_logits: Array | None = None,
        positions: Integers | None = None,
        causal: bool = True,
        blocks: Array | None = None,
        tokens: Array | None = None,
        return_blocks: bool = False,
        return_mass: bool = False,
        out: Array | None = None,
    ) -> Result:
        """Attends over what is stored.

        Args:
            sequences: Each may appear once.
            layer: Which layer of each.
            q: Its heads may be any multiple of the KV heads.
            lengths: How many of the query tokens each sequence has. It may have none.
            selection: What to read. The default is `Selection()`; `winnow.DENSE` is everything.
            scale: Multiplies q·k. The default is 1 / sqrt(head_dim); `value_in_key` has none.
            soft_cap: Each logit becomes soft_cap * tanh(logit / soft_cap).
            sink_logits: [q_heads]: one more logit in each head's softmax, whose value is zero.
            positions: Where the queries stand, per token or the first of each sequence. By
                default they stand at the last positions.
            causal: If false, every query sees what the last token sees.
            blocks: In place of a selection, the blocks to read: [tokens, kv_heads, n], in any
                order, with -1 as padding. Tokens that a query cannot see are masked.
            tokens: Likewise, single tokens.
            return_blocks: Fill in `Result.blocks`.
            return_mass: Fill in `Result.mass`. It needs the `sketch` representation.
            out: An array to hold the output.
        """
        batch = Batch(sequences, layer, lengths, selection)
        options = batch.options(
            scale=scale,
            soft_cap=soft_cap,
            causal=causal,
            positions=positions,
            sink_logits=sink_logits,
            blocks=blocks,
            tokens=tokens,
            return_blocks=return_blocks,
            return_mass=return_mass,
        )
        return self._run(q, out, lambda q: self._native.attend(batch.items(), q, options))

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
        """The scores by which `attend` would choose its blocks, given the same arguments."""
        batch = Batch(sequences, layer, lengths, selection)
        options = batch.options(scale=scale, soft_cap=soft_cap, causal=causal, positions=positions)
        return from_native(
            Scores, self._native.score(batch.items(), floats(q, "q"), options), Kind.of(q)
        )

    def _run(
        self, q: Array, out: Array | None, call: Callable[[Array], _native.AttentionResult]
    ) -> Result:
        queries = floats(q, "q")
        if out is None:
            return from_native(Result, call(queries), Kind.of(q))
        check_out(out, (*queries.shape[:2], self.spec.value_dim), self.spec.dtype)
        native = call(queries)
        (out.detach() if is_torch(out) else out)[...] = Kind.of(out)(native.output)
        return replace(from_native(Result, native, Kind.of(q)), output=out)


def _values(v: Array | None) -> Array | None:
    return None if v is None else floats(v, "v")


def _cuts(sequences: list[Sequence], lengths: Integers | None) -> list[_native.Cut]:
    count = len(sequences)
    each = [None] * count if lengths is None else per_item(lengths, "lengths", count)
    return [_native.Cut(one._native, length) for one, length in zip(sequences, each, strict=True)]
