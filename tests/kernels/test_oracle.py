"""The library against the oracle. The tests that it shares with the server get another rig here."""

import numpy as np
import pytest
import torch

import oracle
from harness import DTYPES, REPRESENTATIONS
from paged_engine import host, to_torch
from server.engine.test_attention import (  # noqa: F401
    MLA,
    SPARSE,
    test_a_little_of_everything,
    test_a_poisoned_sequence_leaves_its_batch_mates_alone,
    test_a_token_sees_nothing_after_it,
    test_an_empty_batch,
    test_chunked_prefill,
    test_decode_and_prefill_in_one_batch,
    test_exact_rounds_of_drafts,
    test_logits_that_keep_rising,
    test_scale_soft_cap_and_sink_logits,
    test_sliding_window,
)
from server.engine.test_cache import (  # noqa: F401
    test_forks_append_from_different_threads,
    test_reading_returns_what_was_written,
    test_unused_slots_and_reused_pages_have_no_effect,
)
from server.engine.test_channel_scales import (  # noqa: F401
    test_bad_scales,
    test_given_scales_undo_outliers,
    test_steps_with_scales_follow_the_oracle,
)
from server.engine.test_sampling import (  # noqa: F401
    SAMPLED,
    test_a_needle_that_is_surveyed_keeps_its_share_among_many_heads,
    test_a_poisoned_draw_leaves_its_batch_mates_alone,
    test_a_run_across_the_budget_and_a_change_in_the_number_of_stripes,
    test_a_run_draws_from_the_group_that_it_completes,
    test_a_token_draws_as_if_it_were_stepped_alone,
    test_decoding,
    test_each_kind_of_draw,
    test_each_query_head_gets_its_best_key,
    test_keys_that_keep_getting_heavier,
    test_logits_that_are_all_equal_or_far_apart,
    test_long_stripes,
    test_many_heads_that_share_long_keys,
    test_the_weights_are_sound,
)
from server.engine.test_selection import (  # noqa: F401
    assert_same_representations,
    test_a_forks_first_unit_is_completed_by_a_sparse_step,
    test_each_kind_of_selection,
    test_each_query_head_gets_its_best_block,
    test_long_rows_are_selected_in_slices,
    test_many_sparse_queries_and_many_sequences,
    test_means_and_bounds,
    test_sketches,
    test_summaries_need_no_recent_window,
    test_truncating_and_appending_equals_a_fresh_sequence,
)
from winnow import DENSE, Selection, paged


@pytest.mark.parametrize("block", [16, 128])
def test_lengths_around_a_block_are_exact(make_rig, block):
    rig = make_rig(block_size=block)
    sequences = [rig.sequence(n - 1) for n in (1, block - 1, block, block + 1, 511, 512)]
    result = rig.step(sequences, selection=SPARSE)
    assert (result.blocks[-1, 0] == np.arange(512 // block)).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "spec", [{"head_dim": 128}, {"heads_per_kv": 16, **MLA}], ids=["gqa", "mla"]
)
def test_fp8(make_rig, dtype, spec, method):
    rig = make_rig(method=method, dtype=dtype, fp8=True, **spec)
    long = rig.sequence(1300)
    sequences = [long, rig.fork(long, 1250), rig.sequence()]
    rig.step(sequences, [1, 3, 70], selection=[SPARSE, SPARSE, DENSE], scale=0.05)
    assert np.array_equal(long.read()[0], rig.held[long][0])


@pytest.mark.sanitize
@pytest.mark.parametrize("representation", REPRESENTATIONS)
@pytest.mark.parametrize(("page_tokens", "block"), [(192, 32), (384, 128), (2048, 16)])
def test_selection_does_not_depend_on_pages(make_rig, representation, page_tokens, block):
    spec = {"dtype": "bfloat16", "representation": representation, "block_size": block}
    usual, other = make_rig(**spec), make_rig(**spec, page_tokens=page_tokens)
    first, second, q = usual.sequence(2500), other.sequence(), usual.q(3)
    for piece in (slice(0, 191), slice(191, 193), slice(193, None)):
        other.append(second, *(x[piece] for x in usual.held[first]))
    assert_same_representations(first, second)
    a, b = (r.attend([s], q, [3], selection=SPARSE) for r, s in [(usual, first), (other, second)])
    assert np.array_equal(a.blocks, b.blocks)
    assert np.array_equal(a.output, b.output)


@pytest.mark.parametrize("selection", [DENSE, None], ids=["dense", "sparse"])
def test_a_million_tokens(make_rig, selection, method):
    rig = make_rig(method=method, dtype="bfloat16", kv_heads=1, head_dim=8, page_tokens=256)
    rig.step([rig.sequence(2**20 + 5)], selection=selection)


def test_a_run_that_crosses_the_budget(make_rig):
    rig = make_rig(dtype="bfloat16", heads_per_kv=4)
    rig.step([rig.sequence(500), rig.sequence(510)], [30, 3], selection=SPARSE)


def test_the_least_budget_works_at_every_length(make_rig):
    rig = make_rig()
    result = rig.step([rig.sequence(500)], [17], selection=Selection(budget=111))
    assert ((result.blocks >= 0).sum(2) >= 6).all()


def test_the_budget_counts_every_token(make_rig):
    rig = make_rig(kv_heads=1)
    result = rig.step([rig.sequence(1000)], [18], selection=Selection(200, sinks=20, recent=70))
    for length, (blocks,) in enumerate(result.blocks, 1001):
        read = [t for t in range(length) if t // 16 in blocks]
        assert 200 - 16 < len(read) <= 200
        assert {*range(20), *range(length - 70, length)} <= set(read)


def test_mass_stops_short_of_the_budget(make_rig):
    rig = make_rig(kv_heads=1, heads_per_kv=1)
    sequence, (k, v), q = rig.sequence(), rig.kv(3000), rig.q(1)
    k[1000] = 2 * q[0]
    rig.append(sequence, k, v)
    result = rig.cache.attend([sequence], 0, q, selection=Selection(budget=1024, mass=0.9))
    assert result.blocks[0, 0].tolist() == [0, 1000 // 16, *range(183, 188)]
    tokens = result.blocks[0, :, :, None] * 16 + np.arange(16)
    rig.check_output(result, 0, sequence, q, tokens, range(3000))


@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_scoring_in_several_rounds(make_rig, representation):
    """With a table this wide, a round holds about 20 tokens."""
    rig = make_rig(dtype="float16", kv_heads=1, heads_per_kv=3, representation=representation)
    sequences, counts, q = [rig.sequence(2100), rig.sequence(1500)], [30, 21], rig.q(51)
    expected = rig.attend(sequences, q, counts, selection=SPARSE)

    pages, (table, *rest) = rig.cache.pages, rig.cache.batch(sequences, counts)
    table = torch.nn.functional.pad(table, (0, 2**18 - table.shape[1]))
    plan = paged.plan(pages, table, *rest, q_heads=3, selection=rig.by_method(SPARSE))
    output, blocks = paged.attend(plan, pages, to_torch(q, pages.device), return_blocks=True)
    assert np.array_equal(host(blocks), expected.blocks)
    assert np.array_equal(host(output), expected.output)


def test_ranks_of_a_split_model_draw_what_the_whole_does(make_rig):
    whole, half = make_rig(method="sample"), make_rig(method="sample", kv_heads=1)
    sequence, part, q = whole.sequence(1500), half.sequence(), whole.q(1)
    half.append(part, *(x[:, 1:] for x in whole.held[sequence]))
    expected = whole.cache.attend([sequence], 7, q, **whole.listing({"selection": SAMPLED}))

    pages, batch = half.cache.pages, half.cache.batch([part], [1])
    plan = paged.plan(pages, *batch, q_heads=2, selection=SAMPLED, first_head=1)
    own = to_torch(q[:, 2:], pages.device)
    _, tokens, weights = paged.attend(plan, pages, own, layer=7, return_tokens=True)
    width = expected.tokens.shape[2]
    assert np.array_equal(host(tokens)[0, 0, :width], expected.tokens[0, 1])
    assert np.array_equal(host(weights)[0, 0, :width], expected.weights[0, 1])


def test_a_sequence_reads_what_a_batch_mate_appends_to_a_page_that_they_share(make_rig):
    rig = make_rig(dtype="bfloat16", method="sample")
    first = rig.sequence(1023)
    second, (k, v), q = rig.fork(first), rig.kv(2), rig.q(2)
    second.numbers, second.tokens = list(first.numbers), 1024
    result = rig.cache.step([first, second], 0, q, k, v, [1, 1], selection=SAMPLED)
    rig._note([first], k, v, [1])
    rig._note([second], k, v, [2])
    rig.check(result, [first, second], q, [1, 1], selection=SAMPLED)


@pytest.mark.sanitize
@pytest.mark.parametrize("count", [1, 9])
def test_the_short_end_of_a_long_prompt_is_exact_beside_sampled_tokens(make_rig, count):
    rig = make_rig(dtype="bfloat16", head_dim=128, heads_per_kv=4, method="sample")
    sequences = [rig.sequence(5000), rig.sequence(6000)]
    rig.step(sequences, [count, count], selection=[SAMPLED, DENSE])


def test_more_sequences_than_the_planner_has_threads(make_rig):
    rig = make_rig(dtype="float16", head_dim=16, kv_heads=8, heads_per_kv=1)
    parent = rig.sequence(300)
    sequences = [rig.fork(parent, 20 + i % 280) for i in range(600)]
    rig.step(sequences, selection=Selection(budget=256))


@pytest.mark.sanitize
def test_the_last_pages_of_a_pool_past_four_gibibytes(make_rig, device):
    rig = make_rig(dtype="bfloat16", head_dim=128, heads_per_kv=4)
    early, q = rig.sequence(1500), rig.q(2)
    expected = rig.attend([early], q, [2], selection=SPARSE)

    # Memory that is never touched costs the CPU nothing.
    count = 2**32 // 2**15 + 64
    keys, values = torch.empty(2, count, 2, 64, 128, dtype=torch.bfloat16, device=device)
    sketches = torch.empty(count, 2, paged.sketch_bytes(128), dtype=torch.uint8, device=device)
    assert keys.numel() > 2**31
    rig.cache.pages, rig.cache.free = (
        paged.Pages(keys, values, sketches, channel_scales=None),
        list(range(count)),
    )
    late = rig.sequence()
    rig.append(late, *rig.held[early])
    result = rig.attend([late], q, [2], selection=SPARSE)
    assert np.array_equal(oracle.wide(result.output), oracle.wide(expected.output))
