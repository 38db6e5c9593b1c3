"""Exact attention in PyTorch. A first prompt gets it, since all its keys are at hand."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from winnow.transformers.layout import Reach

# Queries at a time, which bounds the memory for their logits.
_QUERIES = 256


def attend_to_prompt(q: Tensor, k: Tensor, v: Tensor, reach: Reach, **logits: Any) -> Tensor:
    """Causal attention over one sequence. All are [tokens, heads, dim]."""
    tokens = len(q)
    if reach.chunk and tokens > reach.chunk:
        chunks = zip(*(x.split(reach.chunk) for x in (q, k, v)), strict=True)
        return torch.cat([attend_to_prompt(q, k, v, reach, **logits) for q, k, v in chunks])

    window = min(reach.window or tokens, tokens)
    if window == tokens and logits["soft_cap"] is None and logits["sink_logits"] is None:
        q, k, v = (x.transpose(0, 1)[None] for x in (q, _spread(k, q), _spread(v, q)))
        fused = scaled_dot_product_attention(q, k, v, is_causal=True, scale=logits["scale"])
        return fused[0].transpose(0, 1)

    positions, outputs = torch.arange(tokens, device=q.device), []
    for start in range(0, tokens, _QUERIES):
        asking = slice(start, start + _QUERIES)
        seen = slice(reach.first_seen(start), asking.stop)
        distance = positions[asking, None] - positions[seen]
        visible = (distance >= 0) & (distance < window)
        outputs.append(attend_where(q[asking], k[seen], v[seen], visible, **logits))
    return torch.cat(outputs)


def attend_where(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    *,
    scale: float,
    soft_cap: float | None,
    sink_logits: Tensor | None,
) -> Tensor:
    """`visible` is bool [queries, keys]."""
    queries, keys, values = (x.transpose(0, 1).float() for x in (q, _spread(k, q), _spread(v, q)))
    with torch.autocast(q.device.type, enabled=False):
        logits = scale * queries @ keys.mT
        if soft_cap is not None:
            logits = soft_cap * torch.tanh(logits / soft_cap)
        total = logits.masked_fill_(~visible, -torch.inf).logsumexp(2, keepdim=True)
        if sink_logits is not None:
            total = total.logaddexp(sink_logits.float()[:, None, None])
        return ((logits - total).exp() @ values).transpose(0, 1).to(q.dtype)


def _spread(x: Tensor, q: Tensor) -> Tensor:
    """A key or a value for each query head."""
    return x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)
