// The CUDA back end's kernels, as seen from the host. Every pointer and span here is the device's.
// A launch only enqueues work: its errors surface in cudaGetLastError() or when the stream is done.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "kernels/attention_plan.h"
#include "kernels/cuda/tuning.h"
#include "kernels/operators.h"
#include "kernels/step.h"

namespace winnow::cuda {

struct Queries {
  Geometry geometry;
  int q_heads;
  const Query* data;
  int count;

  constexpr int group() const { return q_heads / geometry.kv_heads; }
};

// Neighbouring queries of one item, which are scored in a single pass over its representations.
struct ScoreRun {
  Range queries;
  Range spans;
  int spans_before;  // In all earlier runs.
};

struct ScoreWork {
  Queries queries;  // Only those that are scored.
  const ScoreRun* runs;
  int run_count;
  int total_spans;
  int most_blocks;  // In any query's view.
};

struct AttentionWork {
  Queries queries;
  AttentionShape shape;
  const AttentionTask* tasks;
  int task_count;
  const Tile* merges;
  int merge_count;
  float* partials;  // [partials, kv_heads, shape.tile_columns(), shape.partial_floats()]
};

void CopyPages(std::span<const Copy> copies, cudaStream_t stream);
void Append(const Geometry& geometry, std::span<const TokenRun> runs, cudaStream_t stream);
void Read(const Geometry& geometry, std::span<const TokenRun> runs, cudaStream_t stream);
void Represent(const Geometry& geometry, std::span<const Unit> units, cudaStream_t stream);

// One of these two fills the candidates' masses.
void ScoreSketches(const ScoreWork& work, cudaStream_t stream);
void ScoreSummaries(const ScoreWork& work, cudaStream_t stream);
// From masses to scores, and from scores to read lists.
void CombineHeads(const ScoreWork& work, cudaStream_t stream);
void SelectBlocks(const Queries& queries, cudaStream_t stream);

void Attend(const AttentionWork& work, cudaStream_t stream);
void MergeSplits(const AttentionWork& work, cudaStream_t stream);

void BlockMeans(const BlockMeansParams& params, cudaStream_t stream);
void SparseDotProduct(const SparseDotProductParams& params, cudaStream_t stream);
void TopK(const TopKParams& params, cudaStream_t stream);

}  // namespace winnow::cuda
