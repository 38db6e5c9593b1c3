"""Softmax, and attention over a pattern."""

from dataclasses import dataclass

from winnow import _native
from winnow._arrays import Array
from winnow.operators._call import Call, Family, autocast, floats, optional_flags, optional_floats
from winnow.operators.stored import Pattern


@dataclass(frozen=True)
class SparseAttention:
    """The outcome of `sparse_attention`. Only the output has a gradient.

    Attributes:
        output: [batch, heads, queries, value_dim]. Zero for a query that is left with no key.
        scores: With `return_scores`, q · k for each of `columns`, unscaled and unmasked.
        probabilities: With `return_probabilities`, the softmax for each of them.
    """

    output: Array
    scores: Array | None
    probabilities: Array | None


class AttentionOperators(Family):
    def softmax(
        self,
        x: Array,
        causal: bool = False,
        log: bool = False,
        mask: Array | None = None,
        *,
        keep: bool = False,
    ) -> Array:
        """Over the last axis. What is masked gives 0, or -inf for the log, also in a whole row.

        Args:
            x: [..., columns].
            causal: Masks each column above its row, in the last two axes.
            log: Gives the logarithm.
            mask: Added to x. It has the shape of x's last axes, perhaps after axes of one.
        """
        while len(getattr(mask, "shape", ())) > 1 and mask is not None and mask.shape[0] == 1:
            mask = mask.reshape(*mask.shape[1:])
        call = Call(self._native, keep, x, mask)
        options = _native.SoftmaxOptions(bool(causal), bool(log))

        def backward(grad: Array, x: Array, mask: Array, y: Array) -> list[Array]:
            gradient = self.softmax_backward(y, grad, causal, log)
            return [gradient, gradient.sum_to_size(getattr(mask, "shape", gradient.shape))]

        y = call.ops.softmax(floats(x, "x"), options, optional_floats(mask, "mask"))
        return call.result(y, backward, with_result=True)

    def softmax_backward(
        self, y: Array, grad: Array, causal: bool = False, log: bool = False, *, keep: bool = False
    ) -> Array:
        """The gradient of x, given the result y."""
        y, grad = autocast(y, grad, dtype=getattr(y, "dtype", None))
        call = Call(self._native, keep, grad)
        options = _native.SoftmaxOptions(bool(causal), bool(log))
        return call.kind(call.ops.softmax_backward(floats(y, "y"), floats(grad, "grad"), options))

    def sparse_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        offsets: Array | Pattern,
        columns: Array | None = None,
        key_padding_mask: Array | None = None,
        attn_mask: Array | None = None,
        *,
        return_scores: bool = False,
        return_probabilities: bool = False,
        keep: bool = False,
    ) -> SparseAttention:
        """softmax(q kᵀ / √dim) v, where query l sees the keys `columns[offsets[l]:offsets[l + 1]]`.

        Args:
            q: [batch, heads, queries, dim].
            k: [batch, heads, keys, dim].
            v: [batch, heads, keys, value_dim].
            offsets: [batch, heads, queries + 1], or a `Pattern` in place of this and `columns`.
            columns: [batch, heads, n]. Those past the last offset are ignored.
            key_padding_mask: [batch, keys]. Zero masks, and any other value keeps.
            attn_mask: [queries, keys], likewise.
        """
        q, k, v = autocast(q, k, v)
        call = Call(self._native, keep, q, k, v)
        constants = offsets, columns, key_padding_mask, attn_mask
        inputs = _inputs(call, q, k, v, *constants)
        found = call.ops.sparse_attention(inputs, bool(return_scores), bool(return_probabilities))
        output = call.result(
            found.output,
            lambda grad, *operands: self.sparse_attention_backward(*operands, grad=grad),
            *constants,
        )
        extras = (None if x is None else call.kind(x) for x in (found.scores, found.probabilities))
        return SparseAttention(output, *extras)

    def sparse_attention_backward(
        self,
        q: Array,
        k: Array,
        v: Array,
        offsets: Array | Pattern,
        columns: Array | None = None,
        key_padding_mask: Array | None = None,
        attn_mask: Array | None = None,
        *,
        grad: Array,
        keep: bool = False,
    ) -> tuple[Array, ...]:
        """The gradients of q, k and v."""
        q, k, v, grad = autocast(q, k, v, grad)
        call = Call(self._native, keep, grad)
        inputs = _inputs(call, q, k, v, offsets, columns, key_padding_mask, attn_mask)
        return call.gradients(call.ops.sparse_attention_backward(inputs, floats(grad, "grad")))


def _inputs(call: Call, *arguments: Array) -> _native.SparseAttentionInputs:
    q, k, v, offsets, columns, key_padding_mask, attn_mask = arguments
    views = call.hold(
        floats(q, "q"),
        floats(k, "k"),
        floats(v, "v"),
        call.pattern(offsets=offsets, columns=columns),
        optional_flags(key_padding_mask, "key_padding_mask"),
        optional_flags(attn_mask, "attn_mask"),
    )
    return _native.SparseAttentionInputs(*views)
