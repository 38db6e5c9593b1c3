"""The kinds of attention that a whole decoder is timed with. Each layer has a cache of its own,
full of random keys and values, to which every token is appended."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import winnow
from decoder import LAYERS, Attend
from layer import PAGE, allocate, ints, shuffled_table
from peers import flashinfer
from winnow import paged
from workload import GQA, SPARE_TOKENS, Read, normal


class Attention(ABC):
    """For a batch of sequences that begin with `context` tokens."""

    tokens = 1  # Of each sequence, in one pass.

    def __init__(self, batch: int, context: int) -> None:
        self.batch, self.context = batch, context
        # They count the token that is being decoded, and end at different places in a page.
        self.lengths = context + torch.arange(batch, dtype=torch.int32, device="cuda") * 7

    def before_replay(self) -> None:  # noqa: B027
        """What the host must do for each token. It is not timed."""

    def after_replay(self) -> None:  # noqa: B027
        """Likewise, once the token is done."""

    def begin_token(self) -> None:
        """From here on, all is in the graph."""
        self.lengths += 1

    @abstractmethod
    def __call__(self, layer: int, q: Tensor, kv: Tensor) -> Tensor: ...

    @abstractmethod
    def seen(self, layer: int) -> Tensor:
        """What the last sequence's latest token could see: [2, tokens, kv_heads, dim]."""

    def read(self, layer: int, q: Tensor) -> Read | None:
        """What it read, if not all."""
        return None


class NoAttention(Attention):
    def __call__(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        return q

    def seen(self, layer: int) -> Tensor:
        raise LookupError("there is no cache")


class Cudnn(Attention):
    """PyTorch gives it no tensor of lengths. So its cache is contiguous and stays `context` long,
    with each new token in the last slot, which only favours it."""

    def __init__(self, batch: int, context: int, group_as_queries: bool) -> None:
        super().__init__(batch, context)
        self._caches = [normal(2, batch, GQA.kv, context, GQA.dim) for _ in range(LAYERS)]
        self._q_shape = (batch, GQA.kv if group_as_queries else GQA.q, -1, GQA.dim)

    def __call__(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        cache = self._caches[layer]
        cache[:, :, :, -1] = kv.transpose(0, 1)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            k, v = cache
            return scaled_dot_product_attention(q.view(self._q_shape), k, v, enable_gqa=True)

    def seen(self, layer: int) -> Tensor:
        return self._caches[layer][:, -1].transpose(1, 2)


class FlashInfer(Attention):
    def __init__(self, batch: int, context: int) -> None:
        super().__init__(batch, context)
        self._table = shuffled_table([context + SPARE_TOKENS] * batch)
        count = self._table.numel()
        self._caches = [normal(count, 2, GQA.kv, PAGE, GQA.dim) for _ in range(LAYERS)]
        self._wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            torch.zeros(2**28, dtype=torch.uint8, device="cuda"),
            "HND",
            use_cuda_graph=True,
            use_tensor_cores=True,
            paged_kv_indptr_buffer=self._table.new_zeros(batch + 1),
            paged_kv_indices_buffer=self._table.new_zeros(count),
            paged_kv_last_page_len_buffer=self._table.new_zeros(batch),
        )

    def before_replay(self) -> None:
        positions = self.lengths.cpu()
        counts = positions // PAGE + 1
        starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()
        pages = torch.cat([row[:n] for row, n in zip(self._table, counts.tolist(), strict=True)])
        shape = GQA.q, GQA.kv, GQA.dim, PAGE
        self._wrapper.plan(starts, pages, positions % PAGE + 1, *shape, q_data_type=torch.bfloat16)

    def begin_token(self) -> None:
        positions = self.lengths.long()
        self._pages = self._table.gather(1, positions[:, None] // PAGE)[:, 0].long()
        self._slots = positions % PAGE
        super().begin_token()

    def __call__(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        self._caches[layer][self._pages, :, :, self._slots] = kv
        output: Tensor = self._wrapper.run(q, self._caches[layer])
        return output

    def seen(self, layer: int) -> Tensor:
        pages = self._caches[layer][self._table[-1]]
        return pages.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : self.lengths[-1]]


def _fill(pages: paged.Pages, count: int, seed: int | None = None) -> None:
    """This many of the first pages get random keys and values, and the others copies of those."""
    numbers = torch.arange(len(pages), dtype=torch.int32, device="cuda")
    tokens = count * PAGE
    plan = paged.plan(
        pages, numbers[None, :count], ints([tokens]), ints([0, tokens]), q_heads=GQA.q
    )
    if seed is not None:
        torch.manual_seed(seed)
    paged.append(plan, pages, *normal(2, tokens, GQA.kv, GQA.dim))
    paged.copy(pages, numbers[count:] % count, numbers[count:])


class Winnow(Attention):
    def __init__(
        self, batch: int, context: int, selection: winnow.Selection, tokens: int = 1
    ) -> None:
        super().__init__(batch, context)
        self.tokens = tokens
        capacity = math.ceil((context + SPARE_TOKENS) / PAGE) * PAGE
        self._selection, self._table = selection, shuffled_table([capacity] * batch)
        self._starts = torch.arange(batch + 1, dtype=torch.int32, device="cuda") * tokens
        self._layers = self._filled_layers()

    def _filled_layers(self) -> list[paged.Pages]:
        layers = [allocate(self._table, GQA) for _ in range(LAYERS)]
        for pages in layers:
            _fill(pages, len(pages))
        return layers

    def begin_token(self) -> None:
        super().begin_token()
        self._plan = paged.plan(
            self._layers[0],
            self._table,
            self.lengths,
            self._starts,
            q_heads=GQA.q,
            selection=self._selection,
            max_query_tokens=self.tokens,
        )

    def __call__(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        output: Tensor = paged.step(self._plan, self._layers[layer], q, *kv.unbind(1), layer=layer)
        return output

    def seen(self, layer: int) -> Tensor:
        return self._read_back(self._layers[layer])

    def _read_back(self, pages: paged.Pages) -> Tensor:
        numbers = self._table[-1]
        both = torch.stack([pages.keys[numbers], pages.values[numbers]])
        return both.transpose(2, 3).flatten(1, 2)[:, : self.lengths[-1]]

    def read(self, layer: int, q: Tensor) -> Read | None:
        if self._selection.dense:
            return None
        _, tokens, weights = paged.attend(
            self._plan, self._layers[layer], q, layer=layer, return_tokens=True
        )
        return tokens[-1], weights[-1]


class WinnowOnServer(Winnow):
    """Its pages cannot be read back, so the last layer has a twin here, which is not timed."""

    # Sending more would take minutes.
    _RANDOM_PAGES = 128

    def __init__(
        self, batch: int, context: int, selection: winnow.Selection, client: winnow.Client
    ) -> None:
        self._client = client
        self._last_kv: Tensor | None = None
        super().__init__(batch, context, selection)

    def _filled_layers(self) -> list[paged.Pages]:
        self._twin = allocate(self._table, GQA)
        spec = {"kv_heads": GQA.kv, "head_dim": GQA.dim, "channel_scales": None}
        layers: list[paged.Pages] = [
            self._client.allocate_pages(len(self._twin), **spec) for _ in range(LAYERS)
        ]
        for seed, pages in [*enumerate(layers), (LAYERS - 1, self._twin)]:
            _fill(pages, self._RANDOM_PAGES, seed)
        return layers

    def __call__(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        self._last_kv = kv
        return super().__call__(layer, q, kv)

    def after_replay(self) -> None:
        self._client.check()
        assert self._last_kv is not None
        plan = paged.plan(self._twin, self._table, self.lengths, self._starts, q_heads=GQA.q)
        paged.append(plan, self._twin, *self._last_kv.unbind(1))

    def seen(self, layer: int) -> Tensor:
        return self._read_back(self._twin)


def cudnn_prompt(context: int) -> Attend:
    """For a whole prompt. It keeps the keys and values, as `winnow_prompt` does."""
    caches = [normal(2, 1, GQA.kv, context, GQA.dim) for _ in range(LAYERS)]

    def attend(layer: int, q: Tensor, kv: Tensor) -> Tensor:
        k, v = caches[layer].copy_(kv.permute(1, 2, 0, 3)[:, None])
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            heads = q[None].transpose(1, 2)
            output = scaled_dot_product_attention(heads, k, v, is_causal=True, enable_gqa=True)
        return output[0].transpose(0, 1)

    return attend


def winnow_prompt(context: int) -> Attend:
    table = shuffled_table([context])
    layers = [allocate(table, GQA) for _ in range(LAYERS)]
    batch = table, ints([context]), ints([0, context])
    plan = paged.plan(layers[0], *batch, q_heads=GQA.q, selection=winnow.DENSE)
    return lambda layer, q, kv: paged.step(plan, layers[layer], q, *kv.unbind(1))
