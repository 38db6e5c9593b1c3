// Each query head's whole mass Z, as one stripe estimates it, by a block of threads.
#pragma once

#include "kernels/cuda/sampling/stripe_pass.cuh"
#include "kernels/cuda/selection/fixed_mass.cuh"

namespace winnow::cuda {

// The estimated mass of a chunk, for the lane's head.
template <int kSteps>
__device__ LogSum MassOf(const LaneChunk<kSteps>& chunk, const LaneQuery<kSteps>& head) {
  float logits[kLaneKeys];
  chunk.Estimate(head, 0, [&](int nth, float x) { logits[nth] = x; });
  if (!__all_sync(kWholeWarp, chunk.all_candidates())) {
    // The shuffle keeps the compiler from doing this for every chunk.
    const int first_key = __shfl_sync(kWholeWarp, chunk.first_key, Lane());
#pragma unroll
    for (int nth = 0; nth < kLaneKeys; ++nth) {
      if (!chunk.candidates.contains(first_key + chunk.sketches.KeyInGroup(nth)))
        logits[nth] = -kInfinity;
    }
  }
  float largest = -FLT_MAX;
  float sum = 0;
#pragma unroll
  for (const float logit : logits) largest = fmaxf(largest, logit);
  largest = LaneMax<4>(largest);
#pragma unroll
  for (const float logit : logits) sum += Exp2(logit - largest);
  return {__fmul_rn(largest, kLn2), LaneSum<4>(sum)};
}

// Stores log Z for each query head, and ends with a barrier. `fixed_mass(member)` is the
// log of the fixed keys'. It is called after a barrier, by whole warps that are laid out as in
// PartMasses.
template <int kSteps, typename FixedMass>
__device__ void EstimateTotals(const SampledQuery& query, const Quartet* quartets,
                               const FixedMass& fixed_mass, StripePasses<kSteps>& passes,
                               float* log_totals) {
  constexpr int kHeads = PartMasses::kHeads;
  static_assert(kHeads == StripePasses<kSteps>::kSurveyHeads);
  __shared__ SharedArray<PartMasses, 1> memory;
  PartMasses& surveyed = *memory.data();
#pragma unroll 1
  for (int member = 0; member < query.heads_per_kv; member += kHeads) {
    const int heads = min(kHeads, query.heads_per_kv - member);
#pragma unroll 1
    for (int i = passes.warp(); i < passes.chunks(true); i += Threads() / 32) {
#pragma unroll 1
      for (int first = 0; first < heads; first += 4) {
        LaneQuery<kSteps> head;
        head.Load(quartets[(member + first) / 4], query.pool.geometry.head_dim);
        const LogSum mass = MassOf(passes.Take(), head);
        LogSum& part = surveyed.parts[i % PartMasses::kParts][first + Lane() % 4];
        if (Lane() < 4) part = i < PartMasses::kParts ? mass : part + mass;
      }
      passes.Release();
    }
    __syncthreads();

    if (32 * passes.warp() < heads * PartMasses::kParts) {
      const int own = member + min(PartMasses::head(), heads - 1);
      const LogSum estimate = surveyed.Whole(passes.chunks(true), heads);
      const float total =
          LogTotal(fixed_mass(own), estimate.largest, estimate.sum, query.stripes.count);
      if (PartMasses::leads(heads)) log_totals[own] = total;
    }
    __syncthreads();
  }
}

}  // namespace winnow::cuda
