"""Which keys sparse prefill must read, in plain float64. It follows docs/prefill.md."""

import numpy as np

import oracle

BAND = 128
EXACT_TOKENS = 4096


def sparse_bands(positions):
    """The positions of each band's queries, among those of one call that are not exact."""
    if len(positions) < BAND:
        return []
    first = max(positions.start, EXACT_TOKENS)
    edges = range(first // BAND * BAND, positions.stop, BAND)
    bands = [range(max(edge, first), min(edge + BAND, positions.stop)) for edge in edges]
    return [band for band in bands if band]


def shares(q, k, queries, logits):
    """[kv_heads, bands of keys]: their part of the probes' attention. q has a row per query."""
    number, kv_heads = queries.start // BAND, k.shape[1]
    result = np.zeros((kv_heads, number + 1))
    for probe in np.clip(number * BAND + np.arange(15, BAND, 16), queries[0], queries[-1]):
        heads = oracle.wide(q[probe - queries.start]).reshape(kv_heads, -1, q.shape[2])
        x = logits(heads @ oracle.wide(k[: probe + 1]).transpose(1, 2, 0))
        attention = np.exp(x - oracle.log_sum_exp(x, 2)[..., None]).mean(1)
        result += np.add.reduceat(attention, np.arange(0, probe + 1, BAND), 1) / 8
    return result


def assert_fewest(own, read, mass, tolerance):
    """`read` has the fixed bands, and the fewest others that bring `own` up to the mass."""
    last = len(own) - 1
    assert {0, last - 1, last} <= set(read)
    chosen, skipped = own[np.setdiff1d(read, [0, last - 1, last])], np.delete(own, read)
    assert skipped.sum() <= (1 - mass) * (1 + tolerance)
    if len(chosen) > 0:
        assert skipped.max(initial=0) <= chosen.min() * (1 + tolerance)
        assert skipped.sum() + chosen.min() > (1 - mass) * (1 - tolerance)
