"""The first and last stages of selection."""

from winnow._arrays import Array, to_numpy
from winnow.operators._call import Call, Family, floats, integers
from winnow.results import TopK


class RetrievalOperators(Family):
    def block_means(self, keys: Array, block_table: Array, *, keep: bool = False) -> Array:
        """The mean key of each page that the table names.

        Args:
            keys: [pages, block_size, heads, dim].
            block_table: Indices of pages, in any shape.

        Returns:
            [*block_table.shape, heads, dim].
        """
        call = Call(self._native, keep, keys)

        def backward(grad: Array, keys: Array, table: Array) -> list[Array]:
            pages = keys.new_tensor(to_numpy(table, "block_table").ravel().tolist(), dtype=int)
            shares = grad.reshape(len(pages), 1, *keys.shape[2:]) / keys.shape[1]
            return [keys.new_zeros(keys[:, :1].shape).index_add(0, pages, shares).expand_as(keys)]

        means = call.ops.block_means(floats(keys, "keys"), integers(block_table, "block_table"))
        return call.result(means, backward, block_table)

    def top_k(
        self,
        scores: Array,
        offsets: Array,
        k: int | Array,
        *,
        sorted: bool = True,
        keep: bool = False,
    ) -> TopK:
        """The highest scores of each segment, exactly. Ties go to the lower index; NaN ranks last.

        Args:
            scores: [n].
            offsets: [segments + 1]: segment i is `scores[offsets[i]:offsets[i + 1]]`.
            k: One value, or one per segment. A segment gets min(k, its length) results.
            sorted: Best first. Otherwise in order of index, which is faster.
        """
        call = Call(self._native, keep, scores)
        best = call.ops.top_k(
            floats(scores, "scores"), integers(offsets, "offsets"), integers(k, "k"), bool(sorted)
        )
        indices = call.kind(best.indices)

        def backward(grad: Array, scores: Array, chosen: Array) -> list[Array]:
            gradient = grad.new_zeros(scores.shape)
            gradient[chosen] = grad
            return [gradient]

        return TopK(call.result(best.values, backward, indices), indices, call.kind(best.offsets))
