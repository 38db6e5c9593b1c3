"""Times the sparse operators' kernels and PyTorch's. See docs/operator-performance.md."""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import linear, scaled_dot_product_attention

import report
import rig_operators as ours
from peers import replay_seconds
from report import Row
from rig_operators import Pattern

Work = Callable[[], Any]

SOFTMAX_SHAPES = [
    (8, 384, 128),
    (8, 784, 512),
    (4, 1024, 768),
    (4, 2048, 1024),
    (2, 2048, 2048),
    (2, 2048, 4096),
    (2, 4096, 4096),
    (1, 2048, 12288),
]


def _compiled(function: Callable[..., Any], *arguments: object) -> Work:
    return partial(torch.compile(function, dynamic=False), *arguments)


def _flat(result: Any) -> Tensor:
    parts = result if isinstance(result, tuple) else [result]
    return torch.cat([x.float().flatten() for x in parts])


def race(case: str, own: Work, **peers: Work) -> Row:
    """Times them all, once their results have been seen to agree."""
    expected = _flat(own())
    times = {}
    for name, work in peers.items():
        if not (_flat(work()) - expected).norm() <= 0.01 * expected.norm():
            raise SystemExit(f"Winnow and {name} disagree on {case}")
        times[name] = replay_seconds(work)
    seconds = replay_seconds(own)
    return {"case": case, **times, "Winnow": seconds, "speed-up": min(times.values()) / seconds}


def products() -> Iterator[Row]:
    """`sparse_dot_product` in float32: 96 heads, 1,024 queries and keys, dim 32, 32 picks"""
    heads, length, dim, picks, clusters = 96, 1024, 32, 32, 100
    q, k, grad = torch.randn(3, heads, length, dim, device="cuda")
    head = torch.arange(heads, device="cuda")[:, None, None]
    rows = torch.arange(heads * length, device="cuda").repeat_interleave(picks)

    def choose(lists: int) -> Tensor:
        """Sorted and distinct, as cuSPARSE needs."""
        return torch.rand(heads, lists, length, device="cuda").topk(picks).indices.sort().values

    def gathered(q: Tensor, k: Tensor, topk: Tensor) -> Tensor:
        return (q[:, :, None] * k[head, topk]).sum(-1)

    def gathered_both(q: Tensor, k: Tensor, topk: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
        terms = grad[..., None] * q[:, :, None]
        grad_k = torch.zeros_like(k).flatten(0, 1)
        grad_k.index_add_(0, (head * length + topk).flatten(), terms.flatten(0, 2))
        return gathered(q, k, topk), (grad[..., None] * k[head, topk]).sum(2), grad_k

    def dense(topk: Tensor) -> Tensor:
        return torch.gather(q @ k.mT, 2, topk)

    def dense_both(topk: Tensor) -> tuple[Tensor, ...]:
        spread = q.new_zeros(heads, length, length).scatter_add_(2, topk, grad)
        return dense(topk), spread @ k, spread.mT @ q

    def compare(name: str, topk: Tensor, by_query: Pattern) -> Iterator[Row]:
        columns = (head * length + topk).flatten()
        by_key = Pattern.of_pairs(columns, rows, heads * length, mapped=True)
        csr = torch.sparse_coo_tensor(torch.stack([rows, columns]), grad.flatten()).to_sparse_csr()
        csr = torch.sparse_csr_tensor(
            csr.crow_indices().int(), csr.col_indices().int(), csr.values(), [heads * length] * 2
        )
        flipped = csr.t().to_sparse_csr()
        flat_q, flat_k = q.flatten(0, 1), k.flatten(0, 1)

        def sparse() -> Any:
            return torch.sparse.sampled_addmm(csr, flat_q, flat_k.T, beta=0).values()

        forward = partial(ours.sddmm, by_query, q, k, picks)
        yield race(
            f"{name}, forward",
            forward,
            dense=partial(dense, topk),
            eager=partial(gathered, q, k, topk),
            compiled=_compiled(gathered, q, k, topk),
            sparse=sparse,
        )
        yield race(
            f"{name}, with backward",
            lambda: (forward(), ours.spmm(by_query, grad, k), ours.spmm(by_key, grad, q)),
            dense=partial(dense_both, topk),
            eager=partial(gathered_both, q, k, topk, grad),
            compiled=_compiled(gathered_both, q, k, topk, grad),
            sparse=lambda: (sparse(), csr @ flat_k, flipped @ flat_q),
        )

    counts = torch.full([heads * length], picks, device="cuda")
    topk = choose(length)
    yield from compare("Top-k", topk, Pattern(counts, head * length + topk))
    topk, groups = choose(clusters), torch.randint(clusters, (heads, length), device="cuda")
    first_slots = (head[..., 0] * clusters + groups).flatten() * picks
    shared = Pattern(counts, head * length + topk, first_slots=first_slots)
    yield from compare("Clustered", topk[head[..., 0], groups], shared)


def softmax() -> Iterator[Row]:
    """Softmax in float16"""

    def backward(y: Tensor, grad: Tensor, log: bool) -> Tensor:
        function = torch._log_softmax_backward_data if log else torch._softmax_backward_data
        return function(grad, y, -1, y.dtype)

    for shape in SOFTMAX_SHAPES:
        x, grad = torch.randn(2, *shape, device="cuda", dtype=torch.float16)
        copy = replay_seconds(partial(torch.empty_like(x).copy_, x))
        for log in (False, True):
            forward = partial(torch.log_softmax if log else torch.softmax, dim=-1)
            for operands, function in (
                ([x], forward),
                ([forward(x), grad], partial(backward, log=log)),
            ):
                name = ", ".join([str(shape), *["log"] * log, *["backward"] * (len(operands) - 1)])
                row = race(
                    name,
                    partial(ours.softmax, operands, False, log),
                    eager=partial(function, *operands),
                    compiled=_compiled(function, *operands),
                )
                yield row | {
                    "of bandwidth": copy * (len(operands) + 1) / 2 / row["Winnow"],
                    "causal": replay_seconds(partial(ours.softmax, operands, True, log)),
                }


def attention() -> Iterator[Row]:
    """CSR attention in float16: 4 × 8 heads, 4,096 queries and keys, dim 64"""
    q, k, v = torch.randn(3, 4, 8, 4096, 64, device="cuda", dtype=torch.float16)

    def sdpa(backend: SDPBackend, bias: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, bias)

    def compare(name: str, mask: Tensor) -> Row:
        rows, columns = mask.flatten(0, 2).nonzero().T
        pattern = Pattern.of_pairs(rows, rows // 4096 * 4096 + columns, 32 * 4096, mapped=False)
        bias = q.new_zeros(mask.shape).masked_fill_(~mask, -math.inf)
        tiles = create_block_mask(lambda b, h, i, j: mask[b, h, i, j], 4, 8, 4096, 4096, "cuda")
        tiled = bool((mask.unflatten(2, (-1, 64)) == mask[:, :, ::64, None]).all())
        return race(
            f"{name}, {mask.sum() / mask.numel():.1%} dense",
            partial(ours.attention, pattern, q, k, v, tiled),
            cuDNN=partial(sdpa, SDPBackend.CUDNN_ATTENTION, bias),
            efficient=partial(sdpa, SDPBackend.EFFICIENT_ATTENTION, bias),
            FlexAttention=_compiled(partial(flex_attention, block_mask=tiles), q, k, v),
        )

    yield compare("Random", torch.rand(4, 8, 4096, 4096, device="cuda") < 0.02)
    # Each row of blocks has its diagonal one, so that none is empty.
    blocks = (torch.rand(4, 8, 64, 64, device="cuda") < 0.0045) | torch.eye(
        64, device="cuda"
    ).bool()
    yield compare("Blocks of 64", blocks.repeat_interleave(64, 2).repeat_interleave(64, 3))


def matmul() -> Iterator[Row]:
    """x Wᵀ, where W is 2,048 × 1,024 in blocks of 32 × 32"""
    for dtype in (torch.float32, torch.bfloat16):
        for rows in (65536, 1):
            for sparsity in (0.5, 0.75, 0.9):
                kept = torch.randperm(2048, device="cuda").view(64, 32) >= sparsity * 2048
                mask = kept.repeat_interleave(32, 0).repeat_interleave(32, 1)
                w = torch.randn(2048, 1024, device="cuda", dtype=dtype) * mask
                x = torch.randn(rows, 1024, device="cuda", dtype=dtype)
                lines, columns = kept.nonzero().T
                bsr = w.to_sparse_bsr(32)
                pattern = Pattern.of_pairs(lines, columns, 64, mapped=True)
                # PyTorch's product takes whole blocks of rows.
                padded = torch.cat([x, x.new_zeros(-rows % 32, 1024)])
                yield race(
                    f"{str(dtype).removeprefix('torch.')}, x of {rows:,}, {sparsity:.0%} sparse",
                    partial(ours.block_matmul, pattern, x, bsr.values().contiguous(), 2048),
                    dense=partial(linear, x, w),
                    BSR=partial(lambda x, w, rows: linear(x, w)[:rows], padded, bsr, rows),
                )


def main(only: report.Only = None, output: report.Output = Path("benchmarks")) -> None:
    """Time the sparse operators against PyTorch: eager, compiled and sparse."""
    cases = {case.__name__: case for case in (products, softmax, attention, matmul)}
    warnings.filterwarnings("ignore", "Sparse ")
    torch._dynamo.config.recompile_limit = 64
    names = report.choose(only, list(cases))
    report.run({name: cases[name] for name in names}, output / "operators")


if __name__ == "__main__":
    typer.run(main)
