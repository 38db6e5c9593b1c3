// What the scoring kernels share.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/numeric.cuh"
#include "kernels/sketch.h"
#include "kernels/weigh.h"

namespace winnow::cuda {

// A query head's scratch.
struct alignas(16) PreparedQuery {
  // q in 16-bit fixed point, as high and low bytes, to multiply with 8-bit means.
  int8_t bytes[2][kMaxHeadDim];
  // The bit planes of Rq's codes, padded to whole mma steps.
  uint32_t planes[kQueryPlanes][RoundUp(kMaxSignWords, 4)];
  float byte_step;
  float code_step;
  int code_sum;
  // The log of the mass of all blocks in view, and of those that are always read.
  float total;
  float always;
  Balance balance;
  float loudness;  // scale² |q|²
};
static_assert(sizeof(PreparedQuery) <= kPreparedQueryBytes);

__device__ inline PreparedQuery& Prepared(const Query& query, int q_head) {
  return reinterpret_cast<PreparedQuery*>(query.scoring.prepared)[q_head];
}

// A query head's masses, indexed by block.
__device__ inline float* Masses(const Scoring& scoring, int q_head) {
  return scoring.masses + int64_t{q_head} * scoring.blocks.size() - scoring.blocks.begin;
}

// The work of one block of a grid of total_spans * kv_heads: one head of a representation page.
struct SpanTask {
  Range queries;
  int span;
  int kv_head;
  const std::byte* data;

  __device__ explicit SpanTask(const ScoreWork& work) {
    const Geometry& g = work.queries.geometry;
    const int index = static_cast<int>(blockIdx.x) / g.kv_heads;
    kv_head = static_cast<int>(blockIdx.x) % g.kv_heads;

    // The last run that starts at or before `index`, by a 32-way search.
    Range among = {0, work.run_count};
    while (among.size() > 1) {
      const int stride = CeilDiv(among.size(), 32);
      const int probe = among.begin + Lane() * stride;
      const bool started = probe < among.end && work.runs[probe].spans_before <= index;
      among.begin += (__popc(__ballot_sync(kWholeWarp, started)) - 1) * stride;
      among.end = min(among.end, among.begin + stride);
    }
    const ScoreRun run = work.runs[among.begin];
    queries = run.queries;
    span = run.spans.begin + index - run.spans_before;
    data = work.queries.data[queries.begin].representation_pages[span] + g.span_offset(kv_head);
  }
};

}  // namespace winnow::cuda
