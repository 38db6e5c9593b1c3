"""Caches whose keys and values are in host memory."""

import numpy as np
import pytest

import winnow
from harness import Rig, read_metrics

TRANSPORTS = ["lane"]
SPARSE = winnow.Selection(budget=256, method="blocks")
SAMPLED = winnow.Selection(budget=256, method="sample")


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("spec", "hot_tokens", "selection"),
    [
        ({"dtype": "bfloat16"}, 512, SPARSE),
        ({"dtype": "float16", "fp8": True}, 128, SPARSE),
        (
            {"value_in_key": True, "value_dim": 32, "heads_per_kv": 16, "dtype": "float16"},
            256,
            SPARSE,
        ),
        ({"block_size": 32, "representation": "min_max", "window": 700}, 512, SPARSE),
        ({}, 512, winnow.Selection(budget=512, mass=0.7)),
        ({"head_dim": 8}, 16384, winnow.Selection(budget=9600, method="blocks")),
        ({"dtype": "bfloat16"}, 512, SAMPLED),
        ({"dtype": "float16", "fp8": True, "window": 700}, 128, SAMPLED),
        (
            {"value_in_key": True, "value_dim": 32, "heads_per_kv": 16, "dtype": "float16"},
            640,
            SAMPLED,
        ),
        ({"head_dim": 8}, 4096, winnow.Selection(budget=2048, method="sample")),
    ],
    ids=str,
)
def test_results_are_those_without_the_tier(make_rig, spec, hot_tokens, selection):
    """Through prefill, decoding, forks, truncation and dense steps, in a seeded order."""
    plain, tiered = make_rig(**spec), make_rig(**spec, host=True, hot_tokens=hot_tokens)
    caches = plain.cache, tiered.cache
    sequences = [cache.create_sequences(3) for cache in caches]

    sampled = selection.method == "sample"
    report = {"return_tokens" if sampled else "return_blocks": True}

    def step(lengths, selection):
        q, (k, v) = plain.q(sum(lengths)), plain.kv(sum(lengths))
        options = {"lengths": lengths, "selection": selection, "scale": 0.2} | report
        a, b = (c.step(s, 0, q, k, v, **options) for c, s in zip(caches, sequences, strict=True))
        for field in ("blocks", "tokens", "weights"):
            assert np.array_equal(getattr(a, field), getattr(b, field))
        assert (a.bytes_read, a.bytes_fetched) == (b.bytes_read, 0)
        assert b.bytes_fetched > 0
        np.testing.assert_allclose(a.lse, b.lse, rtol=1e-5, atol=1e-5)
        np.testing.assert_allclose(*(x.output.astype(float) for x in (a, b)), rtol=0.01, atol=0.002)

    lengths = [3, 300, 4 * selection.budget // 3 + 900]
    kv = plain.kv(sum(lengths))
    for cache, own in zip(caches, sequences, strict=True):
        cache.append(own, 0, *kv, lengths=lengths)
    for action in np.random.default_rng(0).integers(0, 10, 50):
        if action == 0:
            for own in sequences:
                own[1] = own[2].fork(own[2].length() - 5)
        elif action == 1:
            for own in sequences:
                own[2].truncate(own[2].length() - 40)
            step([0, 0, 41], selection)
        step([1, 1, 4] if action == 2 else [1, 1, 1], winnow.DENSE if action == 3 else selection)
    stop = sequences[0][2].length()
    assert np.array_equal(*(own[2].read(start=stop - 99)[0] for own in sequences))


def test_the_least_recently_used_blocks_make_room(start_server):
    server = start_server(host_memory="16MiB")
    with winnow.connect(server.address) as client:
        rig = Rig(client, host=True, hot_tokens=512, kv_heads=1)
        sequence, slots, hits, misses = rig.sequence(1600), [(0, None)] * 32, 0, 0
        for now in range(1, 30):
            result = rig.attend([sequence], rig.q(1), selection=SPARSE)
            wanted = result.blocks[0, 0].tolist()
            slots = [(now if block in wanted else used, block) for used, block in slots]
            missing = [block for block in wanted if (now, block) not in slots]
            for block in missing:
                slots[min(range(32), key=lambda i: slots[i][0])] = (now, block)
            assert result.bytes_fetched == len(missing) * 16 * 128 * 4
            hits, misses = hits + len(wanted) - len(missing), misses + len(missing)
        metrics, status = read_metrics(server), client.status()
    assert (metrics["hot_hits_total"], metrics["hot_misses_total"]) == (16 * hits, 16 * misses)
    assert metrics["fetched_bytes_total"] == misses * 8192
    assert metrics["host_pool_free_bytes"] == 2**24 - 100 * 8192
    # A new sequence's reservation would take one page more than its tokens.
    assert status.host_free_bytes == 2**24 - 104 * 8192


def test_each_set_keeps_the_tokens_of_its_own_groups(make_rig):
    rig = make_rig(host=True, hot_tokens=512, kv_heads=1, method="sample")
    sequence, sets = rig.sequence(3000), [[(0, None)] * 256 for _ in range(2)]
    for now in range(1, 12):
        result, misses = rig.attend([sequence], rig.q(1), selection=SAMPLED), 0
        # The list has the drawn keys of a stripe, which is one set's, before the fixed ones.
        order = sorted(result.tokens[0, 0].tolist(), key=lambda t: not 16 <= t < 3000 - 64)
        for number, slots in enumerate(sets):
            wanted = [token for token in order if token // 64 % 2 == number]
            slots[:] = [(now if token in wanted else used, token) for used, token in slots]
            for token in [token for token in wanted if (now, token) not in slots]:
                slots[min(range(256), key=lambda i, slots=slots: slots[i][0])] = (now, token)
                misses += 1
        assert result.bytes_fetched == misses * 512
    assert 0 < misses < 176


def test_the_methods_can_take_turns(make_rig):
    rig = make_rig(host=True, hot_tokens=512)
    sequence = rig.sequence(1000)
    for rig.method in ("sample", "blocks", "blocks", "sample", "sample"):
        rig.step([sequence], selection=SPARSE)


def test_a_short_context_is_hot_and_a_fork_leaves_it_so(make_rig):
    rig = make_rig(host=True)
    sequence = rig.sequence(200)
    assert rig.step([sequence]).bytes_fetched == 13 * 2 * 8192
    fork = rig.fork(sequence)
    assert rig.step([sequence]).bytes_fetched == 2 * 8192
    assert rig.attend([fork], rig.q(1)).bytes_fetched == 201 * 2 * 512
    named = rig.cache.attend([sequence], 0, rig.q(1), blocks=np.zeros((1, 2, 1), int))
    assert named.bytes_fetched == 2 * 8192


def test_either_pool_can_be_full(start_server):
    with winnow.connect(start_server(memory="1MiB", host_memory="8MiB").address) as client:
        rig = Rig(client, host=True, hot_tokens=128)
        info = rig.cache.describe()
        assert (info.host_bytes_per_token, info.bytes_per_token < 32) == (1024, True)
        sequence = rig.sequence(8000)
        before = client.status()
        with pytest.raises(winnow.ResourceExhaustedError, match="--host_memory"):
            rig.append(sequence, *rig.kv(300))
        with pytest.raises(winnow.ResourceExhaustedError, match="--memory"):
            rig.cache.append(rig.cache.fork([sequence] * 8), 0, *rig.kv(8))
        assert client.status().free_bytes == before.free_bytes
        assert client.status().host_free_bytes == before.host_free_bytes
        rig.step([sequence], selection=SPARSE)


def test_bad_tiers(client, start_server):
    with pytest.raises(winnow.InvalidArgumentError, match="hot_tokens is 256, but needs host"):
        Rig(client, hot_tokens=256)
    with pytest.raises(winnow.InvalidArgumentError, match="a multiple of 128 from 128 to 32768"):
        Rig(client, host=True, hot_tokens=100)
    with (
        winnow.connect(start_server().address) as other,
        pytest.raises(winnow.FailedPreconditionError, match="no --host_memory"),
    ):
        Rig(other, host=True)
