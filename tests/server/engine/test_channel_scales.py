"""A few large channels of the keys or the queries must not drown the others."""

import numpy as np
import pytest
import torch

import oracle
import winnow
from harness import Rig
from winnow import InvalidArgumentError, Selection, paged

TRANSPORTS = ["grpc"]

SPARSE = Selection(budget=256)
LENGTH = 4096
OUTLIERS = [3, 20, 35, 52]
# What the outliers' keys are multiplied and their queries divided by, and the keys' bias there.
CASES = {"keys x5": (5, 0), "keys x100": (100, 0), "queries x8 and a bias": (1 / 8, 30)}


class Haystack:
    """Its logits are the same in every case, but for a constant per query."""

    def __init__(self, factor=1, bias=0):
        self.random = np.random.default_rng(0)
        self.factors = np.where(np.isin(np.arange(64), OUTLIERS), factor, 1).astype(np.float32)
        k = self.random.standard_normal((LENGTH, 1, 64), np.float32)
        self.k = k * self.factors + np.float32(bias) * (self.factors != 1)
        self.questions = 2.5 * self.queries(100)

    def queries(self, count):
        return self.random.standard_normal((count, 2, 64), np.float32) / self.factors

    def scales(self):
        return paged.channel_scales(*map(torch.from_numpy, [self.queries(1024), self.k[:1024]]))

    def store(self, rig):
        sequence = rig.sequence()
        rig.append(sequence, self.k, self.k)
        return sequence

    def kept(self, rig, sequence):
        """The mean share of the questions' attention that is read."""
        options, shares = rig.listing({"selection": SPARSE}), []
        for q in self.questions:
            result = rig.cache.attend([sequence], 0, q[None], **options)
            read = result.tokens if rig.method == "sample" else 16 * result.blocks.T + np.arange(16)
            logits = oracle.wide(q) @ oracle.wide(rig.held[sequence][0][:, 0]).T / 8
            own = logits[:, np.isin(np.arange(logits.shape[1]), read)]
            shares.append(np.exp(oracle.log_sum_exp(own, 1) - oracle.log_sum_exp(logits, 1)))
        return np.mean(shares)

    def kept_with(self, make_rig, method, scales):
        rig = make_rig(kv_heads=1, method=method, channel_scales=[scales])
        return self.kept(rig, self.store(rig))


@pytest.mark.parametrize("case", CASES)
def test_given_scales_undo_outliers(make_rig, method, case):
    haystack, ones = Haystack(*CASES[case]), torch.ones(1, 64)
    usual = Haystack().kept_with(make_rig, method, ones)
    assert haystack.kept_with(make_rig, method, haystack.scales()) > 0.9 * usual
    assert haystack.kept_with(make_rig, method, ones) < 0.85 * usual


@pytest.mark.sanitize
@pytest.mark.parametrize("dim", [64, 80, 128])
def test_steps_with_scales_follow_the_oracle(make_rig, method, dim):
    scales = np.random.default_rng(0).uniform(0.3, 3, (1, 2, dim))
    rig = make_rig(dtype="bfloat16", head_dim=dim, method=method, channel_scales=scales)
    rig.step([rig.sequence(1270), rig.sequence(700)], [12, 1], selection=SPARSE)


def test_the_scales_of_a_sample():
    haystack = Haystack(20)
    q, k = haystack.queries(500), haystack.k[:1000]
    residuals = np.concatenate([x - x.mean(0) for x in np.split(k, range(64, 1000, 64))])
    expected = (np.mean(q**2, (0, 1)) / np.mean(residuals**2, (0, 1))) ** 0.25
    q[7, 1, 3], k[999, 0, 5] = np.nan, np.inf
    scales = paged.channel_scales(torch.from_numpy(q).bfloat16(), torch.from_numpy(k))
    np.testing.assert_allclose(scales[0], expected / np.median(expected), rtol=0.02)


@pytest.mark.parametrize("dead", [1, 40, 64])
def test_channels_that_never_move_get_finite_scales(dead):
    q, k = torch.randn(2, 256, 1, 64, generator=torch.Generator().manual_seed(0))
    k[..., :dead], q[..., : dead // 2] = 30, 0
    scales = paged.channel_scales(q, k)
    assert ((scales >= 1 / 256) & (scales <= 256)).all()
    live = scales[0, dead:]
    assert dead == 64 or live.max() < 1.5 * live.min()


def scales_in_use(rig):
    return rig.cache.describe().channel_scales[0, 0]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("host", [False, True], ids=["device", "host"])
def test_a_cache_learns_its_scales_after_a_warm_up_on_zeros(make_rig, method, case, host):
    rig, haystack = make_rig(kv_heads=1, method=method, host=host), Haystack(*CASES[case])
    zeros = np.zeros((600, 2, 64), np.float32)
    rig.cache.step(rig.sequence(), 0, zeros, zeros[:, :1], zeros[:, :1], lengths=600)
    assert (scales_in_use(rig) == 1).all()

    sequence = haystack.store(rig)
    fork = rig.fork(sequence, LENGTH - 100)
    rig.cache.attend([sequence], 0, haystack.queries(300), lengths=300, selection=winnow.DENSE)
    errors = scales_in_use(rig) * haystack.factors
    assert errors.max() < 2.5 * errors.min()
    usual = Haystack().kept_with(make_rig, method, np.ones((1, 64)))
    for own in (sequence, fork):
        assert haystack.kept(rig, own) > 0.87 * usual
    rig.attend([fork, sequence], haystack.queries(2), selection=SPARSE)


def test_scales_are_learned_from_keys_that_come_one_by_one(make_rig):
    rig, k = make_rig(kv_heads=1), Haystack(20).k
    sequences = rig.cache.create_sequences(3)
    for position in range(300):
        rows = k[3 * position : 3 * position + 3]
        rig.cache.append(sequences, 0, rows, rows)
    scales = scales_in_use(rig)
    assert (scales[OUTLIERS] < 0.2).all()
    assert (np.delete(scales, OUTLIERS) > 0.8).all()


def test_data_with_no_outliers_keeps_all_ones(make_rig):
    rig = make_rig(layers=2, dtype="bfloat16")
    sequence, (k, v) = rig.cache.create_sequence(), rig.kv(3000)
    k[1600], k[1616, 0, 9] = 1e30, np.nan
    for part in np.split(np.arange(3000), 30):
        rig.cache.step(sequence, 1, rig.q(100), k[part], v[part], lengths=100, selection=SPARSE)
    assert np.array_equal(rig.cache.describe().channel_scales, np.ones((2, 2, 64)))


@pytest.mark.sanitize
@pytest.mark.parametrize("spec", [{"host": True}, {"window": 3000, "block_size": 128}], ids=str)
def test_outdated_sketches_are_made_again_in_slices(start_server, spec):
    """Whichever of a parent and its forks is used first, all see sketches of the new scales."""
    with winnow.connect(
        start_server(memory="64MiB", host_memory="64MiB", slice="1MiB").address
    ) as client:
        rig = Rig(client, kv_heads=1, method="sample", **spec)
        parent = rig.sequence(4000)
        forks = [rig.fork(parent), rig.fork(parent, 3900), rig.fork(parent)]
        rig.truncate(forks[2], 3850)
        for _ in range(8):
            Haystack(100).store(rig)
        scales = scales_in_use(rig)
        assert scales.min() < 0.5

        rig.step([forks[0]], [20], selection=Selection(512))
        rig.append(forks[2], *rig.kv(200))
        for sequence in (forks[1], parent, forks[2], forks[0]):
            stored = sequence.representations()
            k = rig.held[sequence][0][stored.start :]
            _, magnitudes = oracle.residuals(k, stored.means, scales)
            np.testing.assert_allclose(stored.magnitudes, magnitudes, rtol=0.01)
            rig.attend([sequence], rig.q(1), selection=Selection(512))


def test_given_scales_are_part_of_the_spec(client, tmp_path):
    spec = {"layers": 2, "kv_heads": 1, "head_dim": 64, "dtype": "float32"}
    scales = np.geomspace(0.5, 2, 128).reshape(2, 1, 64)
    cache = client.cache("scaled", channel_scales=scales, **spec)
    client.cache("scaled", channel_scales=list(torch.tensor(scales).mT.contiguous().mT), **spec)
    for other in (None, 2 * scales):
        with pytest.raises(winnow.AlreadyExistsError, match="channel_scales"):
            client.cache("scaled", channel_scales=other, **spec)

    sequence, k = cache.create_sequence(), Haystack(100).k
    cache.append(sequence, 1, k, k, lengths=len(k))
    in_use = client.open_cache("scaled").describe().channel_scales
    assert np.array_equal(in_use, scales.astype(np.float32))
    sequence.save(tmp_path / "sequence")
    assert np.array_equal(client.cache("plain", **spec).load(tmp_path / "sequence").read(1)[0], k)
    assert client.cache("means", representation="mean", **spec).describe().channel_scales is None


ONES = np.ones((1, 2, 64))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"channel_scales": ONES[..., :32]}, r"channel_scales has shape \[(1, )?2, 32\], and must"),
        ({"channel_scales": 0 * ONES}, "an entry of channel_scales is 0, and must be finite"),
        ({"channel_scales": np.nan * ONES}, "an entry of channel_scales is nan, and must be"),
        ({"channel_scales": 1j * ONES}, "channel_scales has dtype complex128"),
        ({"channel_scales": ONES, "representation": "mean"}, "needs the sketch representation"),
    ],
)
def test_bad_scales(make_rig, spec, message):
    with pytest.raises(InvalidArgumentError, match=message):
        make_rig(**spec)
