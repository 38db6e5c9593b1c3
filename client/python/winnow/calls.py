"""A cache's calls on batches, which either wait for their results or return futures."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from winnow._arrays import Array, Kind, floats
from winnow._batch import Batch, Integers, Selections, Sequences, check_out
from winnow.results import CacheSpec

_Appended = TypeVar("_Appended")
_Attended = TypeVar("_Attended")


class Calls(Generic[_Appended, _Attended]):
    """What `Cache` and `Cache.submit` have in common."""

    def __init__(
        self,
        spec: CacheSpec,
        natives: tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]],
        appended: Callable[[Any], _Appended],
        attended: Callable[[Any, Kind, Array | None], _Attended],
    ) -> None:
        self.spec = spec
        self._append, self._step, self._attend = natives
        self._appended = appended
        self._attended = attended

    def append(
        self,
        sequences: Sequences,
        layer: Integers,
        k: Array,
        v: Array | None = None,
        *,
        lengths: Integers | None = None,
        positions: Integers | None = None,
    ) -> _Appended:
        """Stores keys and values. With `value_in_key` there is no v.

        `positions`, per token or the first of each sequence, says where the caller believes that
        they go. The server refuses them if that is not the end of the layer.
        """
        batch = Batch(sequences, layer, lengths)
        done = self._append(batch.items(positions), floats(k, "k"), _values(v))
        batch.note_written(k)
        return self._appended(done)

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
        return_tokens: bool = False,
        out: Array | None = None,
    ) -> _Attended:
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
            return_tokens=return_tokens,
        )
        if out is not None:
            check_out(out, q, self.spec)
        items = batch.items(positions)
        done = self._step(items, floats(q, "q"), floats(k, "k"), _values(v), options)
        batch.note_written(k)
        return self._attended(done, Kind.of(q), out)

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
        return_tokens: bool = False,
        out: Array | None = None,
    ) -> _Attended:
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
            return_blocks: Fill in `Result.blocks`. It needs the method "blocks".
            return_tokens: Fill in `Result.tokens` and `weights`. It needs the method "sample".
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
            return_tokens=return_tokens,
        )
        if out is not None:
            check_out(out, q, self.spec)
        return self._attended(self._attend(batch.items(), floats(q, "q"), options), Kind.of(q), out)


def _values(v: Array | None) -> object:
    return None if v is None else floats(v, "v")
