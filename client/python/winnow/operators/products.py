"""Products over chosen pairs of queries and keys, and the clusters that can share the choice."""

from typing import NamedTuple

import numpy as np

from winnow import _native
from winnow._arrays import Array, integer, is_torch, to_numpy
from winnow.operators._call import (
    Call,
    Family,
    autocast,
    floats,
    integers,
    optional_integers,
    seed_of,
)
from winnow.operators.stored import Pattern


class Clusters(NamedTuple):
    """Groups of similar queries.

    Attributes:
        groups: int32 [..., queries]. Past a length, it is the number of clusters.
        counts: int32 [..., clusters].
    """

    groups: Array
    counts: Array


class ProductOperators(Family):
    def sparse_dot_product(
        self,
        q: Array,
        k: Array,
        topk: Array | Pattern,
        *,
        groups: Array | None = None,
        keep: bool = False,
    ) -> Array:
        """Unscaled products of chosen pairs: out[..., l, j] = q[..., l] · k[..., topk[..., l, j]].

        Args:
            q: [..., queries, dim].
            k: [..., keys, dim].
            topk: [..., queries, n]. Indices may be in any order, and may repeat.
            groups: As in `clustered_sparse_dot_product`.
        """
        q, k = autocast(q, k)
        call = Call(self._native, keep, q, k)
        pattern = call.pattern(topk=topk, groups=groups)
        return call.result(
            call.ops.sparse_dot_product(floats(q, "q"), floats(k, "k"), pattern),
            lambda grad, q, k, topk, groups: self.sparse_dot_product_backward(
                q, k, topk, grad, groups=groups
            ),
            topk,
            groups,
        )

    def clustered_sparse_dot_product(
        self, q: Array, k: Array, topk: Array, groups: Array, *, keep: bool = False
    ) -> Array:
        """`sparse_dot_product`, where each query has the indices of its group.

        Args:
            topk: [..., clusters, n].
            groups: [..., queries]. A group that is not one of the clusters gives zeros.
        """
        return self.sparse_dot_product(q, k, topk, groups=groups, keep=keep)

    def sparse_dot_product_backward(
        self,
        q: Array,
        k: Array,
        topk: Array | Pattern,
        grad: Array,
        *,
        groups: Array | None = None,
        keep: bool = False,
    ) -> tuple[Array, ...]:
        """The gradients of q and k."""
        q, k, grad = autocast(q, k, grad)
        call = Call(self._native, keep, grad)
        pattern = call.pattern(topk=topk, groups=groups)
        views = floats(q, "q"), floats(k, "k"), pattern, floats(grad, "grad")
        return call.gradients(call.ops.sparse_dot_product_backward(*views))

    def sparse_weighted_average(
        self,
        weights: Array,
        v: Array,
        topk: Array | Pattern,
        *,
        groups: Array | None = None,
        keep: bool = False,
    ) -> Array:
        """out[..., l] = Σⱼ weights[..., l, j] v[..., topk[..., l, j]].

        Args:
            weights: [..., queries, n]. A weight of zero hides even a NaN.
            v: [..., keys, dim].
            topk: As in `sparse_dot_product`, and likewise `groups`.
        """
        weights, v = autocast(weights, v)
        call = Call(self._native, keep, weights, v)
        pattern = call.pattern(topk=topk, groups=groups)
        return call.result(
            call.ops.sparse_weighted_average(floats(weights, "weights"), floats(v, "v"), pattern),
            lambda grad, weights, v, topk, groups: self.sparse_weighted_average_backward(
                weights, v, topk, grad, groups=groups
            ),
            topk,
            groups,
        )

    def sparse_weighted_average_backward(
        self,
        weights: Array,
        v: Array,
        topk: Array | Pattern,
        grad: Array,
        *,
        groups: Array | None = None,
        keep: bool = False,
    ) -> tuple[Array, ...]:
        """The gradients of the weights and v."""
        weights, v, grad = autocast(weights, v, grad)
        call = Call(self._native, keep, grad)
        pattern = call.pattern(topk=topk, groups=groups)
        views = floats(weights, "weights"), floats(v, "v"), pattern, floats(grad, "grad")
        return call.gradients(call.ops.sparse_weighted_average_backward(*views))

    def cluster_queries(
        self,
        q: Array,
        lengths: Array | None,
        clusters: int,
        iterations: int = 10,
        bits: int = 32,
        seed: int = 0,
        *,
        keep: bool = False,
    ) -> Clusters:
        """Hashes the queries, and runs k-means on the hashes.

        Args:
            q: [batch, ..., queries, dim].
            lengths: [batch], how many of the queries count, or None for all.
            clusters: There may be more than queries.
            iterations: Up to 1,000.
            bits: Of a hash, up to 64.
            seed: Chooses the planes that give the bits.
        """
        call = Call(self._native, keep, q.detach() if is_torch(q) else q)
        options = _native.ClusterOptions(
            integer(clusters, "clusters"),
            integer(iterations, "iterations"),
            integer(bits, "bits"),
            seed_of(seed),
            *call.hold(optional_integers(lengths, "lengths")),
        )
        found = call.ops.cluster_queries(floats(q, "q"), options)
        return Clusters(call.kind(found.groups), call.kind(found.counts))

    def aggregate(self, x: Array, groups: Array, factors: Array, *, keep: bool = False) -> Array:
        """y[..., c] = factors[..., c] times the sum of x over group c, or zero if that is empty.

        Args:
            x: [..., queries, dim].
            groups: [..., queries]. A query whose group is not one of the clusters is left out.
            factors: [..., clusters].
        """
        x, factors = autocast(x, factors)
        call = Call(self._native, keep, x, factors)
        views = floats(x, "x"), integers(groups, "groups"), floats(factors, "factors")
        return call.result(
            call.ops.aggregate(*views),
            lambda grad, x, factors, groups: [
                self.broadcast(grad, groups, factors),
                self._factors_gradient(x, grad, groups, factors),
            ],
            groups,
        )

    def broadcast(self, y: Array, groups: Array, factors: Array, *, keep: bool = False) -> Array:
        """The transpose of `aggregate`: each query gets its group's y, times its factor."""
        y, factors = autocast(y, factors)
        call = Call(self._native, keep, y, factors)
        views = floats(y, "y"), integers(groups, "groups"), floats(factors, "factors")
        return call.result(
            call.ops.broadcast(*views),
            lambda grad, y, factors, groups: [
                self.aggregate(grad, groups, factors),
                self._factors_gradient(grad, y, groups, factors),
            ],
            groups,
        )

    def _factors_gradient(self, x: Array, y: Array, groups: Array, factors: Array) -> Array:
        """For each cluster, its y times the sum of its queries' x, if autograd wants that."""
        if not (is_torch(factors) and factors.requires_grad):
            return None
        sums = self.aggregate(x, groups, factors.new_ones(factors.shape), keep=True)
        own = np.broadcast_to(np.arange(factors.shape[-1])[:, None], (*factors.shape, 1))
        products = self.sparse_dot_product(y, sums, own)
        return factors.new_tensor(to_numpy(products, "products").astype(float))[..., 0]
