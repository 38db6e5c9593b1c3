// Cuts attention into tasks of similar size, each of which then runs once per KV head.
//
// A *column* is one query head of one query token. A *tile* is a set of columns that read the same
// keys: part of one token's GQA group, or, for dense attention, of several neighbouring tokens'. A
// long tile is *split* along its keys, and its tasks leave partial results to be merged.
#pragma once

#include <span>
#include <vector>

#include "kernels/step.h"

namespace winnow {

// Splits begin at multiples of this many slots.
inline constexpr int kSlotAlignment = 64;

struct Tile {
  int first_query;
  int first_column;  // Counted from the first query's first column in the group.
  int columns;
  Range seen_by_any;  // Tokens.
  Range seen_by_all;
  int first_partial;  // Of `splits` in a row. Unused with a single split.
  int splits;

  constexpr int query(int column, int group) const {
    return first_query + (first_column + column) / group;
  }
  constexpr int q_head(int column, int group, int kv_head) const {
    return kv_head * group + (first_column + column) % group;
  }
};

struct AttentionTask {
  Tile tile;
  int split;
  // For dense attention, tokens. Otherwise the tokens of the read list, counted one after another.
  Range slots;
};

struct AttentionPlanOptions {
  int group;         // Query heads per KV head.
  int tile_columns;  // The most columns in a tile.
  int target_tasks;  // Split until there are about this many. Also the limit on partial results.
  int least_slots;   // The least average length of a split. At least kSlotAlignment.
};

struct AttentionPlan {
  std::vector<AttentionTask> tasks;
  std::vector<Tile> merges;  // The tiles that are split.
};

// The queries that want an output, in runs that read the same keys.
void FindRuns(std::span<const Query> queries, std::vector<Range>& runs);

// Reuses the plan's memory.
void PlanAttention(std::span<const Query> queries, std::span<const Range> runs,
                   const AttentionPlanOptions& options, AttentionPlan& plan);

}  // namespace winnow
