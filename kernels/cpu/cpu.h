// The CPU's kernels, one per file. Each spreads its work over OpenMP's threads.
#pragma once

#include <span>

#include "kernels/selection/scored_query.h"

namespace winnow::cpu {

// The most columns in a tile of attention.
inline constexpr int kTileColumns = 64;

// Stores the batch's writes, and represents the units that they complete.
void Append(const PagedBatch& batch);
// One head of the `index`th of those.
void Represent(const PagedBatch& batch, int index, int kv_head);

// Selection of blocks, in order. It fills the queries' scores, and then their read lists.
void Score(const PagedBatch& batch, std::span<const ScoredQuery> queries);
void Select(const PagedBatch& batch, std::span<const ScoredQuery> queries);
void Weigh(const PagedBatch& batch, std::span<const ScoredQuery> queries);

// Fills the read lists of the tokens that sample.
void Draw(const PagedBatch& batch);
// Points the read lists at the runs' hot tokens.
void FetchHot(const PagedBatch& batch);
// Gives the drawn keys their weights.
void SetWeights(const PagedBatch& batch);

// Fills the lists of sparse prefill.
void ChooseBands(const PagedBatch& batch);

void Attend(const PagedBatch& batch);

// Score() turns masses into log shares of this log mass.
inline float& TotalMass(const ScoredQuery& query, int q_head) {
  return reinterpret_cast<float*>(query.record)[q_head];
}

}  // namespace winnow::cpu
