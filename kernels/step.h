// One launch over the paged cache. The lists are in host memory; every pointer in them is the back
// end's, and aligned to 16 bytes where it points at q, k, v, an output or a page.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/geometry.h"
#include "kernels/hot.h"
#include "kernels/operators.h"

namespace winnow {

struct Copy {
  const std::byte* from;
  Address to;
  int64_t bytes;  // A multiple of 8.
};

// Consecutive tokens of one KV page, and where they lie outside it.
struct TokenRun {
  Address page;
  Address* table_entry;  // Appends only: set to `page`.
  Address k;             // [tokens, kv_heads, head_dim]
  Address v;             // [tokens, kv_heads, value_dim]. Unused with value_in_key.
  Range tokens;
};

// A unit whose keys are complete, and which is now to be represented.
struct Unit {
  const Address* pages;  // The layer's table of KV pages.
  Address page;          // The representation page.
  Address* table_entry;  // Set to `page`.
  int index;             // Within the layer.
};

// What a query token reads, per KV head: runs of `run_tokens` tokens, such as blocks.
struct ReadList {
  int* indices = nullptr;        // [kv_heads, width]. -1 is padding. Null for dense attention.
  Address* addresses = nullptr;  // [kv_heads, width]: the head's part of the page of each run.
  int width = 0;
  int run_tokens = 1;  // block_size or 1.

  constexpr int* indices_of(int kv_head) const { return indices + int64_t{kv_head} * width; }
  constexpr Address* addresses_of(int kv_head) const {
    return addresses + int64_t{kv_head} * width;
  }
};

// How a query token's blocks are scored. The `list.width` best then fill its ReadList, ascending.
struct Scoring {
  // [kv_heads, blocks.size()]. Null if nothing is to be scored, and scratch if there is an output.
  float* scores = nullptr;
  float* masses = nullptr;  // Scratch: [q_heads, padded_blocks()].
  Address notes = {};       // Scratch: notes_bytes(), laid out by the back end.
  Range blocks;             // Those in view.
  Range candidates;         // Those that compete. The others are always read, and score +inf.
  bool shared = false;      // Give every KV head the same scores.

  constexpr int padded_blocks() const { return RoundUp(blocks.size(), 4); }
  constexpr int most_spans() const { return blocks.size() / (kSpanTokens / kMaxBlockSize) + 2; }

  // Room for a record per four heads of a group, two words per KV head and block, and one per query
  // head and span.
  static constexpr int kRecordBytes = 6144;
  constexpr int64_t notes_bytes(int64_t kv_heads, int64_t group) const {
    return kv_heads *
           (CeilDiv(group, 4) * kRecordBytes + 8 * padded_blocks() + 4 * group * most_spans());
  }

  // A head's row, indexed by block.
  constexpr float* scores_of(int64_t kv_head) const {
    return scores + kv_head * blocks.size() - blocks.begin;
  }
  constexpr float* masses_of(int64_t q_head) const {
    return masses + q_head * padded_blocks() - blocks.begin;
  }

  // The query heads whose masses make a KV head's scores.
  constexpr Range voters(int kv_head, int group, int q_heads) const {
    return shared ? Range{0, q_heads} : Range{kv_head * group, (kv_head + 1) * group};
  }
};

// Estimates what a selection from sketches leaves unread. See docs/selection.md.
struct Weighing {
  float* skipped = nullptr;  // [q_heads]: the log of the mass. Null if nothing is to be weighed.
  // If above 0, the worst blocks leave the ReadList for as long as each head keeps this share.
  float enough = 0;
  int* dropped = nullptr;  // [kv_heads]: how many left it.
};

// One query token.
struct Query {
  const std::byte* q;  // [q_heads, head_dim]
  Address output;      // [q_heads, value_dim]. Null if only the scores are wanted.
  float* lse;          // [q_heads]
  const Address* pages;
  const Address* representation_pages;
  const float* sink_logits;  // [q_heads], or null.
  float scale;
  float soft_cap;  // 0 for none.
  Range view;      // The tokens that it can see.
  int item;        // Neighbours with the same item share their pages, scale, soft cap and sinks.
  ReadList list;
  Scoring scoring;
  Weighing weighing;
  // Its list is pointed at these, as far as they hold it. Without scoring, that list is made of all
  // the blocks in view. No two queries of a launch have the same page.
  HotBlocks hot;

  constexpr bool weighed() const { return weighing.skipped != nullptr; }
  constexpr bool tiered() const { return hot.page != nullptr; }
  constexpr bool scored() const { return scoring.scores != nullptr; }
  constexpr bool dense() const { return list.indices == nullptr; }
};

// The most entries that one StepParams may hold, in all its lists together.
inline constexpr int kMaxStepEntries = 1 << 15;
// And the most queries times q_heads.
inline constexpr int kMaxStepColumns = 1 << 19;

// And the most uploads, and downloads, which do not count as entries.
inline constexpr int kMaxTransfers = 32;

// The lists take effect in this order. Uploads and downloads have one end in pinned or mirrored
// memory, and their addresses and sizes are multiples of 16.
struct StepParams {
  Geometry geometry;
  int q_heads = 0;
  std::span<const Copy> uploads;
  std::span<const Copy> copies;
  std::span<const TokenRun> appends;
  std::span<const Unit> units;
  std::span<const Query> queries;
  std::span<const TokenRun> reads;
  std::span<const Operation> operations;
  std::span<const Copy> downloads;

  // A launch of operations alone has no geometry.
  constexpr int group() const { return q_heads / std::max(1, geometry.kv_heads); }
};

}  // namespace winnow
