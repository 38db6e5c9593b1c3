"""Exact attention within a first prompt, computed beside the model so that q need not travel."""

import torch
from torch.nn.functional import scaled_dot_product_attention

# Queries at a time, which bounds the memory for their logits.
_CHUNK = 256


def attend_locally(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    window: int | None,
    scale: float,
    soft_cap: float | None,
    sink_logits: torch.Tensor | None,
) -> torch.Tensor:
    """Causal attention over one sequence. All are [tokens, heads, dim]."""
    tokens, group = len(q), q.shape[1] // k.shape[1]
    window = min(window or tokens, tokens)
    q, k, v = (x.transpose(0, 1) for x in (q, *(y.repeat_interleave(group, 1) for y in (k, v))))
    if window == tokens and soft_cap is None and sink_logits is None:
        fused = scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True, scale=scale)
        return fused[0].transpose(0, 1)

    output = q.new_empty(*q.shape[:2], v.shape[2])
    positions = torch.arange(tokens, device=q.device)
    for start in range(0, tokens, _CHUNK):
        asking = slice(start, start + _CHUNK)
        seen = slice(max(0, start - window + 1), asking.stop)
        logits = scale * q[:, asking].float() @ k[:, seen].float().mT
        if soft_cap is not None:
            logits = soft_cap * torch.tanh(logits / soft_cap)
        distance = positions[asking, None] - positions[seen]
        logits.masked_fill_((distance < 0) | (distance >= window), -torch.inf)
        total = logits.logsumexp(2, keepdim=True)
        if sink_logits is not None:
            total = total.logaddexp(sink_logits.float()[:, None, None])
        output[:, asking] = (logits - total).exp() @ v[:, seen].float()
    return output.transpose(0, 1)
