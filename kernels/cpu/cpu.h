// The CPU's kernels, one per file. Each spreads its work over OpenMP's threads.
#pragma once

#include <span>

#include "kernels/scored_query.h"

namespace winnow::cpu {

// The most columns in a tile of attention.
inline constexpr int kTileColumns = 64;

// Stores the batch's writes, and represents the units that they complete.
void Append(const PagedBatch& batch);
void Represent(const PagePool& pool, PageTables tables, int kv_head, int unit);

// Selection, in order. It fills the queries' scores, and then their read lists.
void Score(const PagedBatch& batch, std::span<const ScoredQuery> queries);
void Select(const PagedBatch& batch, std::span<const ScoredQuery> queries);
void Weigh(const PagedBatch& batch, std::span<const ScoredQuery> queries);

// Points the read lists at the runs' hot blocks.
void FetchBlocks(const PagedBatch& batch);

void Attend(const PagedBatch& batch);

// Score() turns masses into log shares of this log mass.
inline float& TotalMass(const ScoredQuery& query, int q_head) {
  return reinterpret_cast<float*>(query.notes)[q_head];
}

}  // namespace winnow::cpu
