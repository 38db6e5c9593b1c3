"""A small engine over `winnow.paged`, which stands where a server's cache does in a `Rig`.

It hands out pages in random order. All that the library may not look at is poisoned: the pages
start as NaN, and unused entries of the table are out of range.
"""

import itertools
from types import SimpleNamespace

import numpy as np
import torch

import winnow
from harness import Rig
from winnow import paged
from winnow._arrays import to_numpy

POOL_BYTES = 2**26
STRAY_PAGE = 2**31 - 1


def to_torch(array, device):
    if array is None:
        return None
    bytes_ = torch.from_numpy(np.array(array).view(np.uint8))
    return bytes_.view(getattr(torch, array.dtype.name)).reshape(array.shape).to(device)


def host(tensor):
    return to_numpy(tensor.contiguous(), "a result")


def poison(pages):
    for x in (pages.keys, pages.values, pages.sketches, pages.fp8_scales):
        if x is not None:
            x.view(torch.uint8).fill_(255)
    return pages


class PagedSequence:
    def __init__(self, cache, numbers=(), tokens=0):
        self.cache, self.numbers, self.tokens = cache, list(numbers), tokens

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.cache.free += self.numbers

    def length(self):
        return self.tokens

    def fork(self, length=None):
        fork = PagedSequence(self.cache, self.numbers, self.tokens)
        fork.truncate(self.tokens if length is None else length)
        return fork

    def truncate(self, length):
        """Full pages may be shared, so the one that will be written is copied."""
        pages = self.cache.pages
        whole, rest = divmod(length, pages.page_tokens)
        last, self.numbers, self.tokens = self.numbers[whole:][:1], self.numbers[:whole], length
        if rest > 0:
            self.numbers.append(self.cache.free.pop())
            paged.copy(pages, last, self.numbers[-1:])

    def grow(self, tokens):
        self.tokens += tokens
        while len(self.numbers) * self.cache.pages.page_tokens < self.tokens:
            self.numbers.append(self.cache.free.pop())

    def _rows(self, x):
        """[rows, kv_heads, ...] from [pages, kv_heads, rows of a page, ...]."""
        bits = x.view(torch.uint8)[self.numbers].view(x.dtype)
        return bits.transpose(1, 2).flatten(0, 1)

    def read(self, start=0, stop=None):
        pages = self.cache.pages
        k, v = self._rows(pages.keys), self._rows(pages.values)
        if pages.fp8_scales is not None:
            scales = self._rows(pages.fp8_scales)
            k, v = k.float() * scales[..., :1], v.float() * scales[..., -1:]
        k, v = (host(x[: self.tokens][start:stop].to(pages.dtype)) for x in (k, v))
        return k, None if pages.value_in_key else v

    def representations(self):
        """Unpacked as docs/library.md lays them out."""
        pages, dim = self.cache.pages, self.cache.spec.head_dim
        unit = 64 if pages.representation == "sketch" else pages.block_size
        units = self._rows(pages.sketches.unflatten(2, (pages.page_tokens // unit, -1)))
        units = units[: self.tokens // unit].contiguous()
        fields = dict.fromkeys(["means", "signs", "magnitudes", "minima", "maxima"])
        if pages.representation == "sketch":
            fields |= unpack_sketches(host(units), dim)
            if pages.channel_scales is not None:
                fields["means"] /= host(pages.channel_scales)
        elif pages.representation == "mean":
            fields["means"] = host(units.view(pages.dtype))
        else:
            fields["minima"], fields["maxima"] = np.split(host(units.view(pages.dtype)), 2, 2)
        return winnow.Representations(start=0, **fields)


def unpack_sketches(groups, dim):
    count, heads, words = *groups.shape[:2], -(-dim // 32)
    signs, magnitudes, mean, steps, _ = np.split(
        groups, np.cumsum([256 * words, 64, 32 * words, 8]), axis=2
    )
    steps = steps.copy().view(np.float32)
    signs = signs.reshape(count, heads, 16, words, 4, 4).transpose(0, 2, 4, 1, 3, 5)
    return {
        "means": steps[..., :1] * mean.view(np.int8)[..., :dim],
        "signs": signs.reshape(64 * count, heads, 4 * words)[..., : dim // 8],
        "magnitudes": (steps[..., 1:] * magnitudes).transpose(0, 2, 1).reshape(-1, heads),
    }


class PagedCache:
    def __init__(self, device, layers, window=None, channel_scales=(None,), **spec):
        spec["channel_scales"] = channel_scales[0]
        one = paged.allocate(1, **spec)
        count = min(8192, POOL_BYTES // (one.keys.nbytes + one.values.nbytes))
        self.pages = poison(paged.allocate(count, device=device, **spec))
        self.free = np.random.default_rng(count).permutation(count).tolist()
        self.device = device
        defaults = {"block_size": 16, "value_in_key": False, "fp8": False}
        self.spec = SimpleNamespace(**defaults | spec | {"value_dim": one.value_dim}, window=window)

    def create_sequence(self):
        return PagedSequence(self)

    def batch(self, sequences, counts):
        """The table, the lengths and the query starts."""
        page, window = self.pages.page_tokens, self.spec.window
        width = max((len(one.numbers) for one in sequences), default=0) + 2
        table = np.full((len(sequences), width), STRAY_PAGE, np.int32)
        for row, one, count in zip(table, sequences, counts, strict=True):
            first = max(0, one.tokens - count + 1 - window) // page if window else 0
            row[first : len(one.numbers)] = one.numbers[first:]
        lengths, starts = [one.tokens for one in sequences], [0, *itertools.accumulate(counts)]
        return [
            torch.tensor(x, dtype=torch.int32, device=self.device) for x in (table, lengths, starts)
        ]

    def append(self, sequences, layer, k, v, lengths):
        for one, count in zip(sequences, lengths, strict=True):
            one.grow(count)
        batch = self.batch(sequences, lengths)
        plan = paged.plan(self.pages, *batch, q_heads=self.spec.kv_heads, window=self.spec.window)
        paged.append(plan, self.pages, to_torch(k, self.device), to_torch(v, self.device))

    def step(self, sequences, layer, q, k, v, lengths, **options):
        for one, count in zip(sequences, lengths, strict=True):
            one.grow(count)
        return self.attend(sequences, layer, q, lengths, new=(k, v), **options)

    def attend(
        self, sequences, layer, q, lengths=None, selection=None, new=(), sink_logits=None, **options
    ):
        """A plan has one selection. Dense sequences ride with the first, as its prompts, and the
        other selections' sequences are padding to it."""
        counts = lengths or [1] * len(sequences)
        chosen = selection if isinstance(selection, list) else [selection] * len(sequences)
        sparse = list(dict.fromkeys(one for one in chosen if one != winnow.DENSE))
        table, all_lengths, starts = self.batch(sequences, counts)
        tensors = [to_torch(x, self.device) for x in (q, *new)]
        sampled = any(one is not None and one.method == "sample" for one in chosen)
        sampled = options["return_tokens"] = options.get("return_tokens", sampled)
        options |= {"layer": layer, "return_lse": True, "return_blocks": not sampled}
        paddings = {"tokens": -1, "weights": np.float32(0)} if sampled else {"blocks": -1}
        lists = {name: np.full((len(q), self.spec.kv_heads, 0), x) for name, x in paddings.items()}
        options["sink_logits"] = to_torch(sink_logits, self.device)
        merged = SimpleNamespace(
            output=np.full((*q.shape[:2], self.spec.value_dim), np.nan, q.dtype),
            lse=np.full(q.shape[:2], np.nan, np.float32),
        )
        for turn, selection in enumerate(sparse or [winnow.DENSE]):
            prompts = [turn == 0 and one == winnow.DENSE for one in chosen]
            members = np.array([one == selection for one in chosen], bool) | np.array(prompts, bool)
            plan = paged.plan(
                self.pages,
                table,
                all_lengths * torch.tensor(members, device=self.device),
                starts,
                q_heads=q.shape[1],
                selection=selection,
                window=self.spec.window,
                prompts=prompts if sparse and any(prompts) else None,
                # Both ways must give the same.
                max_query_tokens=max([1, *counts]) if len(q) % 2 else None,
            )
            results = (paged.step if new else paged.attend)(plan, self.pages, *tensors, **options)
            output, lse, *own = map(host, results)
            rows = members.repeat(counts)
            assert not output[~rows].any()
            assert np.isneginf(lse[~rows]).all()
            merged.output[rows], merged.lse[rows] = output[rows], lse[rows]
            for (name, padding), x in zip(paddings.items(), own, strict=True):
                assert (x[~rows] == padding).all()
                more = [(0, 0), (0, 0), (0, max(0, x.shape[2] - lists[name].shape[2]))]
                lists[name] = np.pad(lists[name], more, constant_values=padding)
                lists[name][rows, :, : x.shape[2]] = x[rows]
        # As wide as the longest list.
        width = (next(iter(lists.values())) >= 0).sum(2).max(initial=0)
        vars(merged).update({name: x[:, :, :width] for name, x in lists.items()})
        return merged


class PagedRig(Rig):
    def __init__(self, device, **spec):
        super().__init__(SimpleNamespace(cache=lambda _, **s: PagedCache(device, **s)), **spec)

    def score(self, sequence, q, plan, selection, options):
        """The library reports none."""
        return None, None

    def channel_scales(self):
        scales = self.cache.pages.channel_scales
        return np.ones((self.spec.kv_heads, 1)) if scales is None else host(scales)
