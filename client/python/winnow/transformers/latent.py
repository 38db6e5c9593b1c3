"""Multi-head latent attention, as in DeepSeek V3.

The model caches one latent per token, and expands all of them into every head's keys and values at
every step. The expansion is linear, so it can be applied to the queries and the output instead.
"""

from typing import Any

import torch
from torch import Tensor


class Expansion:
    """An attention module's map from a latent to its heads' keys and values.

    A key ends with rotary channels, which all heads share, and which follow the latent in a page.
    """

    def __init__(self, module: Any, heads: int, value_dim: int, latent: Tensor) -> None:
        projection, rank = module.kv_b_proj, latent.shape[-1]
        if type(projection) is torch.nn.Linear and not projection.weight.is_meta:
            weight = projection.weight
        else:  # It is quantized, adapted or offloaded.
            weight = projection(torch.eye(rank, dtype=latent.dtype, device=latent.device)).T
        weight = weight.unflatten(0, (heads, -1))
        self._keys, self._values = weight[:, :-value_dim], weight[:, -value_dim:]

    def absorb(self, q: Tensor) -> Tensor:
        """Queries, [..., heads, dim], that give the same logits against the latents."""
        width = self._keys.shape[1]
        latent = torch.einsum("...hd,hdr->...hr", q[..., :width], self._keys)
        return torch.cat([latent, q[..., width:]], dim=-1)

    def values(self, latents: Tensor) -> Tensor:
        """From [..., heads, rank]."""
        return torch.einsum("...hr,hdr->...hd", latents, self._values)

    def explains(self, q: Tensor, k: Tensor, v: Tensor, latents: Tensor) -> bool:
        """Whether the module made k and v in this way. All are [tokens, heads, dim]."""
        logits = (self.absorb(q).float() * latents).sum(2)
        values = self.values(latents[..., : self._values.shape[2]].expand(-1, q.shape[1], -1))
        pairs = (logits, (q.float() * k).sum(2)), (values.float(), v.float())
        return all((own - true).norm() <= 0.05 * true.norm() for own, true in pairs)
