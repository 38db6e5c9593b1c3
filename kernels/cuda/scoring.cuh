// What the kernels of selection hand to each other, in a query's notes.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/numeric.cuh"
#include "kernels/sketch.h"

namespace winnow::cuda {

// A 1-bit mma takes the signs of a key in steps of four words.
inline constexpr int kMaxSignSteps = CeilDiv(kMaxSignWords, 4);

// Where scoring leaves a query head's masses.
struct Ledger {
  float* masses = nullptr;       // Indexed by block.
  float* span_masses = nullptr;  // Indexed by span: the log of the mass of its candidates.
  Range candidates;              // Empty for a head that only fills up its quartet.
};

// All that is known of one query head.
struct alignas(16) HeadNotes {
  float byte_step;  // What one unit of `bytes` and of `planes` is worth, times the scale.
  float code_step;
  int code_sum;
  float soft_cap;
  Ledger ledger;

  float loudness;  // scale² |q|²
  // The log of the mass of the blocks that are always read, and of all blocks in view.
  float always;
  float total;
};

// Four heads of a group, as the 8 columns of an mma. The arrays end in the lane that reads them,
// which is `8 * head + 4 * part + quad`.
struct alignas(16) Quartet {
  // q in 16-bit fixed point, 64 channels at a time. The parts are the high and the low bytes.
  // Each 16 channels have their even words first, and then their odd.
  uint4 bytes[kMaxHeadDim / 64][32];
  // The bits of Rq's codes. The parts are planes 0 and 1, and then planes 2 and 3.
  uint32_t planes[kMaxSignSteps][2][32];
  HeadNotes heads[4];
};
static_assert(sizeof(Quartet) <= Scoring::kRecordBytes && kMaxHeadDim % 64 == 0);

// A block per quartet, KV head and query.
inline dim3 QuartetGrid(const Queries& queries) {
  return dim3(CeilDiv(queries.group, 4), queries.geometry.kv_heads, queries.count);
}

// The query head of a member of this block's quartet. The group's last stands in for those missing.
__device__ inline int QuartetHead(const Queries& queries, int member) {
  return static_cast<int>(blockIdx.y) * queries.group +
         min(4 * static_cast<int>(blockIdx.x) + member, queries.group - 1);
}

class Notes {
 public:
  __device__ Notes(const Queries& queries, const Scoring& scoring)
      : queries_(queries), scoring_(scoring) {}

  __device__ Quartet* quartets(int kv_head) const {
    return reinterpret_cast<Quartet*>(scoring_.notes) + kv_head * CeilDiv(queries_.group, 4);
  }
  __device__ HeadNotes& head(int q_head) const {
    const int member = q_head % queries_.group;
    return quartets(q_head / queries_.group)[member / 4].heads[member % 4];
  }
  // Those that have candidates.
  __device__ Range spans() const {
    if (scoring_.candidates.size() == 0) return {};
    const int shift = queries_.geometry.block_shift();
    return {(scoring_.candidates.begin << shift) / kSpanTokens,
            CeilDiv(scoring_.candidates.end << shift, kSpanTokens)};
  }
  // Room for two words per block.
  __device__ int* survivors(int64_t kv_head) const {
    return reinterpret_cast<int*>(quartets(queries_.geometry.kv_heads)) +
           kv_head * 2 * scoring_.padded_blocks();
  }
  __device__ float* span_masses(int64_t q_head) const {
    return reinterpret_cast<float*>(survivors(queries_.geometry.kv_heads)) +
           q_head * scoring_.most_spans() - spans().begin;
  }

 private:
  const Queries& queries_;
  const Scoring& scoring_;
};

// One head of a representation page, and the queries that score it.
struct SpanTask {
  const std::byte* data = nullptr;
  Range queries;
  int span = 0;
  int kv_head = 0;

  // Tasks are numbered by run, then by head, and then by span.
  __device__ static SpanTask At(const ScoreWork& work, int index) {
    const Geometry& g = work.queries.geometry;
    const ScoreRun* run = work.runs;
    for (int left = work.run_count; left > 1; left -= left / 2) {
      if (run[left / 2].spans_before * g.kv_heads <= index) run += left / 2;
    }
    index -= run->spans_before * g.kv_heads;
    const int span = run->spans.begin + index % run->spans.size();
    const int kv_head = index / run->spans.size();
    return {run->pages[span] + g.span_offset(kv_head), run->queries, span, kv_head};
  }
};

}  // namespace winnow::cuda
