"""Futures, long appends and many clients at once."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import winnow
from harness import Rig, assert_close


@pytest.mark.sanitize
def test_futures_give_what_waiting_gives(make_rig):
    rig = make_rig(layers=3)
    waited, *flown = rig.cache.create_sequences(3)
    prompt = rig.kv(300)
    steps = [(layer, rig.q(1), *rig.kv(1)) for _ in range(3) for layer in range(3)]
    options = {"selection": winnow.Selection(budget=128)}
    for layer in range(3):
        rig.cache.append(waited, layer, *prompt, lengths=300)
        for sequence in flown:
            rig.cache.submit.append(sequence, layer, *prompt, lengths=300)
    futures = [[rig.cache.submit.step(one, *step, **options) for one in flown] for step in steps]

    for step, pair in zip(steps, futures, strict=True):
        expected = rig.cache.step(waited, *step, **options).output
        for future in reversed(pair):
            assert_close(future.result().output, expected.astype(float), 1e-6)
            assert future.done()
            assert future.result() is future.result()


def test_arrays_may_be_reused_and_other_calls_wait(make_rig):
    rig = make_rig()
    sequence = rig.cache.create_sequence()
    k, v = rig.kv(50)
    for value in range(6):
        k[...] = value
        rig.cache.submit.append(sequence, 0, k, v, lengths=50)
    fork = sequence.fork()
    rig.cache.submit.append(sequence, 0, k, v, lengths=50)
    assert (sequence.length(), fork.length()) == (350, 300)
    assert np.array_equal(fork.read()[0][:, 0, 0], np.arange(6).repeat(50))


def test_futures_can_be_awaited(make_rig):
    rig = make_rig()
    sequences = [rig.sequence(200) for _ in range(6)]
    q, out = rig.q(1), rig.q(1)

    async def attend_all():
        with pytest.raises(winnow.InvalidArgumentError, match="layer is 5"):
            await rig.cache.submit.attend(sequences[0], 5, q)
        assert (await rig.cache.submit.attend(sequences[0], 0, q, out=out)).output is out
        submit = rig.cache.submit.attend
        return await asyncio.gather(*(submit(one, 0, q, return_blocks=True) for one in sequences))

    for sequence, result in zip(sequences, asyncio.run(attend_all()), strict=True):
        rig.check(result, [sequence], q, [1])


def test_nothing_follows_a_failed_write_unnoticed(make_rig):
    rig = make_rig()
    sequence = rig.sequence(10)
    k, v = rig.kv(1)
    failed = rig.cache.submit.append(sequence, 0, k[:, :1], v)
    later = [rig.cache.submit.append(sequence, 0, k, v) for _ in range(2)]
    assert sequence.length() == 10
    with pytest.raises(winnow.InvalidArgumentError, match="k has shape"):
        failed.result()
    for future in later:
        with pytest.raises(winnow.FailedPreconditionError, match=r"earlier write .* k has shape"):
            future.result()

    rig.cache.submit.append(sequence, 0, k[:, :1], v)
    with pytest.raises(winnow.FailedPreconditionError, match="earlier write"):
        rig.cache.attend(sequence, 0, rig.q(1))
    rig.step([sequence])


def test_nothing_else_hides_a_failed_write(make_rig, tmp_path):
    rig = make_rig()
    a, b = rig.sequence(10), rig.sequence(10)
    k, v = rig.kv(2)

    async def submit_and_give_up():
        async def wait():
            await rig.cache.submit.append([a, b], 0, k[:, :1], v)

        task = asyncio.create_task(wait())
        await asyncio.sleep(0)
        return task.cancel() or task.exception() is None

    # An await that finds the answer there has nothing to be cancelled in, and raises.
    while not asyncio.run(submit_and_give_up()):
        pass
    for use in (a.fork, lambda: a.save(tmp_path / "a"), lambda: a.move(rig.client)):
        with pytest.raises(winnow.FailedPreconditionError, match="earlier write"):
            use()
    for sequence in (a, b):
        with pytest.raises(winnow.FailedPreconditionError, match="earlier write"):
            rig.step([sequence])
    rig.step([a, b])


@pytest.mark.sanitize
@pytest.mark.parametrize("spec", [{}, {"value_in_key": True, "head_dim": 128, "value_dim": 64}])
def test_a_long_ragged_append_arrives_in_parts(make_rig, spec):
    rig = make_rig(**spec)
    parent = rig.sequence(100)
    sequences = [rig.fork(parent, 70), rig.sequence(), parent]
    lengths = [2500, 0, 15_001]
    k, v = rig.kv(sum(lengths))
    rig.cache.append(sequences, 0, k[::-1].copy()[::-1], v, lengths=lengths)
    rig._note(sequences, k, v, lengths)
    for sequence in sequences:
        assert np.array_equal(sequence.read()[0], rig.held[sequence][0])
    rig.step(sequences, scale=0.1, selection=winnow.Selection(budget=256))


def test_a_long_append_of_the_wrong_shape_changes_nothing(make_rig):
    rig = make_rig()
    sequence = rig.sequence(5)
    k, v = rig.kv(5000)
    with pytest.raises(winnow.InvalidArgumentError, match=r"k has shape \[5000, 2, 64\]"):
        rig.cache.append(sequence, 0, k, v, lengths=4999)
    with pytest.raises(winnow.InvalidArgumentError, match=r"v has shape \[4999, 2, 64\]"):
        rig.cache.append(sequence, 0, k, v[1:], lengths=5000)
    rig.step([sequence])


def test_many_clients_decode_beside_a_prefill_in_small_slices(start_server):
    server = start_server(memory="512MiB", workspace="16MiB", slice="8MiB", lane_size="4MiB")

    def work(number):
        with winnow.connect(server.address, shared_memory=number % 2) as client:
            rig = Rig(client, head_dim=32 if number == 5 else 64)
            sequence = rig.sequence(300 + 50 * number)
            for _ in range(2 if number < 2 else 15):
                tokens = 150 if number < 2 else 1
                selection = winnow.Selection(budget=128) if number else winnow.DENSE
                rig.step([sequence], [tokens], selection=selection)
            return sequence.length() == len(rig.held[sequence][0])

    with ThreadPoolExecutor(16) as threads:
        assert all(threads.map(work, range(16)))
