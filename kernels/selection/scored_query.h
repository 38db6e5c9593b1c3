// A query token whose blocks are scored, and the scratch memory in which that is done. A token that
// samples has no blocks, and uses only the record.
#pragma once

#include "kernels/paged_batch.h"

namespace winnow {

// Scoring takes memory in proportion to the context. So a batch's scored tokens go through it in
// *rounds*, of as many as fit. This is one round's memory.
struct ScoringScratch {
  // A back end's record has room for a part per token and per four query heads, a counter
  // per KV head, two words per KV head and block, and one per query head and span.
  static constexpr int kRecordPartBytes = 6144;

  static constexpr int Padded(int blocks) { return RoundUp(blocks, 4); }
  static constexpr int MostSpans(int blocks) { return blocks / (kSpanTokens / kMaxBlockSize) + 2; }

  // For one token with up to this many blocks in view: its masses, its scores and its record.
  static constexpr int64_t TokenBytes(int64_t kv_heads, int64_t heads_per_kv, int blocks) {
    const int64_t words =
        4 + (heads_per_kv + 3) * Padded(blocks) + heads_per_kv * Padded(MostSpans(blocks));
    return kRecordPartBytes + kv_heads * (CeilDiv(heads_per_kv, 4) * kRecordPartBytes + 4 * words);
  }

  Address memory;
  int64_t token_bytes;
  int most_blocks;
  Range tokens;  // Among those that are scored.

  constexpr Address record(int token) const {
    return memory + (token - tokens.begin) * token_bytes;
  }
};

struct ScoredQuery {
  Rows q;  // This token's alone.
  PageTables tables;
  const float* sink_logits;
  ChannelScales channel_scales;
  float scale;
  float soft_cap;
  Range view;
  Range blocks;      // Those in view.
  Range candidates;  // Those that compete. The others are always read, and score +inf.
  bool shared;       // All KV heads get the same scores.

  float* masses;      // [q_heads, padded_blocks()]
  float* scores;      // [kv_heads, blocks.size()]
  bool keeps_scores;  // Whether anything needs them after selection.
  Address record;

  // The `count` best blocks fill each KV head's list, ascending.
  ReadLists lists;
  int count;

  // As in Descriptor and Operands, for this token.
  bool weighed;
  float enough;  // If above 0, the worst blocks leave a list while each head keeps this share.
  float* skipped;
  int* dropped;

  // For the `index`th scored token of the batch, which is in this run.
  WINNOW_ANYWHERE static ScoredQuery Of(const PagedBatch& batch, const QueryRun& run,
                                        const ScoringScratch& scratch, int index) {
    const Geometry& g = batch.geometry();
    const Operands& operands = batch.OperandsOf(run);
    const int nth = index - run.before.scored;
    const int64_t row = run.first_row + nth;
    const Pick pick = run.sampled() ? Pick{} : run.selector.PickFor(g, run.View(nth));
    // Masses and scores end the token's memory.
    const int64_t row_floats = ScoringScratch::Padded(scratch.most_blocks);
    float* scores = reinterpret_cast<float*>(scratch.record(index + 1)) - g.kv_heads * row_floats;
    return {.q = {operands.q.at(static_cast<int>(row), 0), 0, operands.q.head_stride},
            .tables = batch.TablesOf(run),
            .sink_logits = operands.sink_logits,
            .channel_scales = operands.channel_scales,
            .scale = operands.scale,
            .soft_cap = operands.soft_cap,
            .view = run.View(nth),
            .blocks = pick.entries,
            .candidates = pick.candidates,
            .shared = run.selector.shared,
            .masses = scores - batch.q_heads() * row_floats,
            .scores = run.attends() ? scores : operands.scores,
            .keeps_scores = run.weighed || !run.attends(),
            .record = scratch.record(index),
            .lists = batch.ListOf(run, nth, 0),
            .count = run.attends() ? pick.count : 0,
            .weighed = run.weighed && !run.sampled(),
            .enough = run.selector.mass,
            .skipped = operands.skipped ? operands.skipped + row * batch.q_heads() : nullptr,
            .dropped = operands.dropped ? operands.dropped + row * g.kv_heads : nullptr};
  }

  constexpr const std::byte* q_of(int q_head) const { return q.at(0, q_head); }
  constexpr ReadLists list_of(int kv_head) const { return lists.of(0, 0, kv_head); }

  // A head's row, indexed by block.
  constexpr int padded_blocks() const { return ScoringScratch::Padded(blocks.size()); }
  constexpr float* masses_of(int64_t q_head) const {
    return masses + q_head * padded_blocks() - blocks.begin;
  }
  constexpr float* scores_of(int64_t kv_head) const {
    return scores + kv_head * blocks.size() - blocks.begin;
  }

  // The query heads whose masses make a KV head's scores.
  constexpr Range Voters(int kv_head, int heads_per_kv, int q_heads) const {
    return shared ? Range{0, q_heads} : Range{kv_head * heads_per_kv, (kv_head + 1) * heads_per_kv};
  }
};

}  // namespace winnow
