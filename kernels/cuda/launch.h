// The CUDA back end's kernels, as seen from the host. Every pointer and span here is the device's.
// A launch only enqueues work: its errors surface in cudaGetLastError() or when the stream is done.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <span>

#include "kernels/attention_plan.h"
#include "kernels/cuda/tuning.h"
#include "kernels/step.h"

namespace winnow::cuda {

struct Stream {
  cudaStream_t handle;
  bool overlap;  // Whether a kernel may start before the previous one ends. See overlap.cuh.

  constexpr Stream serial() const { return {handle, false}; }
};

DeviceLimits LimitsOf(int ordinal);
// Whether the current device runs code that was compiled for that.
bool CanOverlapKernels();
// Readies a kernel for a launch with this much dynamic shared memory.
void Configure(const void* kernel, int shared_bytes);

struct Queries {
  Geometry geometry;
  int q_heads;
  int group;
  const Query* data;
  int count;
};

// Neighbouring queries of one item, which are scored in a single pass over its representations.
struct ScoreRun {
  const Address* pages;  // Of representations.
  Range queries;
  Range spans;
  int spans_before;  // In all earlier runs.
};

struct ScoreWork {
  Queries queries;  // Only those that are scored.
  const ScoreRun* runs;
  int run_count;
  int total_spans;
  ScoreShape shape;  // For sketches.
};

struct SelectWork {
  Queries queries;  // The same.
  SelectShape shape;
  int* arrivals;  // [queries, kv_heads], zero. Only if there are several slices.
};

struct AttentionWork {
  Queries queries;
  AttentionShape shape;
  const AttentionTask* tasks;
  int task_count;
  const Tile* merges;
  int merge_count;
  float* partials;  // [partials, kv_heads, shape.tile_columns, shape.partial_floats()]
};

// Copies between host and device, which also time the step that lies between them. Times are the
// device's, in nanoseconds.
struct TransferWork {
  static constexpr int kMaxBlocks = 32;

  std::array<Copy, kMaxTransfers + 1> copies;
  int count;
  uint64_t* ended;  // Raised to the time at which this ends.
  // Downloads only. As a block ends, it stores how long after `since` it began, which is never 0.
  const uint64_t* since;
  uint64_t* reports;  // [kMaxBlocks], in host memory.
};

// Returns its number of blocks.
int Transfer(const TransferWork& work, Stream stream);

void CopyPages(std::span<const Copy> copies, Stream stream);
void Append(const Geometry& geometry, std::span<const TokenRun> runs, Stream stream);
void Read(const Geometry& geometry, std::span<const TokenRun> runs, Stream stream);
// These two do not wait for the previous kernel, which must not be the one that wrote their keys.
void Sketch(const Geometry& geometry, std::span<const Unit> units, Stream stream);
void Summarize(const Geometry& geometry, std::span<const Unit> units, Stream stream);

// Selection, in order. The first two are for sketches, and the third takes their place otherwise.
void RoundQueries(const Queries& queries, Stream stream);
void ScoreSketches(const ScoreWork& work, Stream stream);
void ScoreSummaries(const ScoreWork& work, Stream stream);
void MeasureFixed(const Queries& queries, Stream stream);
void SelectBlocks(const SelectWork& work, Stream stream);
void Weigh(const Queries& queries, Stream stream);

// Points the read lists at the queries' hot blocks.
void FetchBlocks(const Queries& queries, Stream stream);

void AttendNarrow(const AttentionWork& work, Stream stream);
void AttendWide(const AttentionWork& work, Stream stream);
void MergeSplits(const AttentionWork& work, Stream stream);

}  // namespace winnow::cuda
