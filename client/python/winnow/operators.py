"""The stages of retrieval, on the caller's own arrays."""

from winnow import _native
from winnow._arrays import Array, Kind, floats, integers
from winnow.results import TopK, from_native


class Operators:
    """`Client.ops`. Values are float16, bfloat16, float32 or float64, and results are the same."""

    def __init__(self, native: _native.Operators) -> None:
        self._native = native

    def block_means(self, keys: Array, block_table: Array) -> Array:
        """The mean key of each page that the table names.

        Args:
            keys: [pages, block_size, heads, dim].
            block_table: Indices of pages, in any shape.

        Returns:
            [*block_table.shape, heads, dim].
        """
        table = integers(block_table, "block_table")
        return Kind.of(keys)(self._native.block_means(floats(keys, "keys"), table))

    def sparse_dot_product(self, q: Array, k: Array, topk: Array) -> Array:
        """Unscaled products of chosen pairs: out[..., l, j] = q[..., l] · k[..., topk[..., l, j]].

        Args:
            q: [..., queries, dim].
            k: [..., keys, dim].
            topk: [..., queries, n]. Indices may be in any order, and may repeat.
        """
        products = self._native.sparse_dot_product(
            floats(q, "q"), floats(k, "k"), integers(topk, "topk")
        )
        return Kind.of(q)(products)

    def top_k(self, scores: Array, offsets: Array, k: int | Array, *, sorted: bool = True) -> TopK:
        """The highest scores of each segment, exactly. Ties go to the lower index; NaN ranks last.

        Args:
            scores: [n].
            offsets: [segments + 1]: segment i is `scores[offsets[i]:offsets[i + 1]]`.
            k: One value, or one per segment. A segment gets min(k, its length) results.
            sorted: Best first. Otherwise in order of index, which is faster.
        """
        native = self._native.top_k(
            floats(scores, "scores"), integers(offsets, "offsets"), integers(k, "k"), bool(sorted)
        )
        return from_native(TopK, native, Kind.of(scores))
