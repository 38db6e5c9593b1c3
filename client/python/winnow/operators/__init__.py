"""Sparse operators on the caller's own arrays. docs/operators.md has the formulas."""

from winnow import _native
from winnow.operators.attention import AttentionOperators, SparseAttention
from winnow.operators.block_sparse import BlockIndex, BlockMatrices, BlockMatrix
from winnow.operators.products import Clusters, ProductOperators
from winnow.operators.retrieval import RetrievalOperators
from winnow.operators.stored import Pattern, StoredTensor

__all__ = [
    "BlockIndex",
    "BlockMatrix",
    "Clusters",
    "Operators",
    "Pattern",
    "SparseAttention",
    "StoredTensor",
]


class Operators(RetrievalOperators, ProductOperators, AttentionOperators):
    """`Client.ops`. Values are float16, bfloat16, float32 or float64, and results are the same.

    A `StoredTensor` may stand for any array, and `keep=True` gives results as such. PyTorch tensors
    that require gradients get them through autograd. For other arrays there are the `_backward`
    methods, whose `grad` is the gradient of the operator's result.

    Attributes:
        block_sparse: Makes block-sparse matrices.
    """

    def __init__(self, native: _native.Operators) -> None:
        super().__init__(native)
        self.block_sparse = BlockMatrices(native)
