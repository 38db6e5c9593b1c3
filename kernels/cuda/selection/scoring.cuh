// What the kernels of selection hand to each other, in a query's record.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/numeric.cuh"
#include "kernels/selection/sketch.h"

namespace winnow::cuda {

// A 1-bit mma takes the signs of a key in steps of four words.
inline constexpr int kMaxSignSteps = CeilDiv(kMaxSignWords, 4);

// Where scoring leaves a query head's masses.
struct MassArrays {
  float* masses = nullptr;       // Indexed by block.
  float* span_masses = nullptr;  // Indexed by span: the log of the mass of its candidates.
  Range candidates;              // Empty for a head that only fills up its quartet.
};

// All that is known of one query head.
struct alignas(16) HeadRecord {
  float byte_step;  // What one unit of `bytes` and of `planes` is worth, times the scale.
  float code_step;
  int code_sum;
  float soft_cap;
  MassArrays arrays;

  float loudness;  // scale² |q|²
  // The log of the mass of the blocks that are always read, and of all blocks in view.
  float always;
  float total;
};

// Four query heads, as the 8 columns of an mma. The arrays end in the lane that reads them,
// which is `8 * head + 4 * part + quad`.
struct alignas(16) Quartet {
  // q in 16-bit fixed point, 64 channels at a time. The parts are the high and the low bytes.
  // Each 16 channels have their even words first, and then their odd.
  uint4 bytes[kMaxHeadDim / 64][32];
  // The bits of Rq's codes. The parts are planes 0 and 1, and then planes 2 and 3.
  uint32_t planes[kMaxSignSteps][2][32];
  HeadRecord heads[4];
};
static_assert(sizeof(Quartet) <= ScoringScratch::kRecordPartBytes && kMaxHeadDim % 64 == 0);
static_assert(sizeof(ScoredQuery) <= ScoringScratch::kRecordPartBytes);

// The token of a block, in a grid whose last dimension is the round's tokens.
__device__ inline int TokenOfBlock(const Round& round) {
  return round.scratch.tokens.begin + static_cast<int>(blockIdx.z);
}

// The query head of a member of a KV head's nth quartet. The last stands in for any missing.
__device__ inline int QuartetHead(int heads_per_kv, int kv_head, int nth, int member) {
  return kv_head * heads_per_kv + min(4 * nth + member, heads_per_kv - 1);
}

// One token's record, in the order of its parts. prepare_query.cuh begins it.
class TokenRecord {
 public:
  __device__ TokenRecord(const Round& round, int token)
      : g_(round.batch.geometry()),
        heads_per_kv_(round.batch.tiling.heads_per_kv),
        most_blocks_(round.scratch.most_blocks),
        memory_(round.scratch.record(token)) {}

  __device__ ScoredQuery& query() const { return *reinterpret_cast<ScoredQuery*>(memory_); }
  __device__ Quartet* quartets(int kv_head) const {
    return reinterpret_cast<Quartet*>(memory_ + ScoringScratch::kRecordPartBytes) +
           kv_head * CeilDiv(heads_per_kv_, 4);
  }
  __device__ HeadRecord& head(int q_head) const {
    const int member = q_head % heads_per_kv_;
    return quartets(q_head / heads_per_kv_)[member / 4].heads[member % 4];
  }
  // How many slices of a row of scores have been selected from.
  __device__ int* arrivals(int kv_head) const {
    return reinterpret_cast<int*>(quartets(g_.kv_heads)) + 4 * kv_head;
  }
  // Room for two words per block.
  __device__ int* survivors(int64_t kv_head) const {
    return arrivals(g_.kv_heads) + kv_head * 2 * ScoringScratch::Padded(most_blocks_);
  }
  // Indexed by span, given the query's candidates.
  __device__ float* span_masses(int64_t q_head, Range candidates) const {
    return reinterpret_cast<float*>(survivors(g_.kv_heads)) +
           q_head * ScoringScratch::MostSpans(most_blocks_) - g_.SpansOf(candidates).begin;
  }

 private:
  const Geometry& g_;
  int heads_per_kv_;
  int most_blocks_;
  Address memory_;
};

}  // namespace winnow::cuda
