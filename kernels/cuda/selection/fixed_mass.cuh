// The exact mass of a query's fixed keys, by a block of threads.
#pragma once

#include "kernels/cuda/selection/exact_logits.cuh"
#include "kernels/cuda/tuning.h"

namespace winnow::cuda {

// The masses of eight query heads, in shared memory. Each is cut into the same parts however many
// warps there are, so that it rounds the same in any batch. A warp sums one part at a time.
struct PartMasses {
  static constexpr int kParts = DrawShape::kMaxWarps;
  static constexpr int kHeads = ExactLogits<float>::kHeads;
  static_assert(kHeads * kParts <= 32 * DrawShape::kMinWarps);

  LogSum parts[kParts][kHeads];

  // The block's first threads add the parts up. Each is for this head, and one leads for each.
  __device__ static int head() { return Thread() / kParts; }
  __device__ static bool leads(int heads) { return head() < heads && Thread() % kParts == 0; }

  // By whole warps, if so many parts and heads have been written.
  __device__ LogSum Whole(int count, int heads) const {
    const int part = Thread() % kParts;
    const LogSum own = head() < heads && part < count ? parts[part][head()] : LogSum{};
    return own.OverLanes<1, kParts>();
  }
};

__device__ inline int FixedParts(const SampledQuery& query) {
  return min(PartMasses::kParts, CeilDiv(query.stripes.fixed(), ExactLogits<float>::kKeys));
}

// For the heads from `member` on. It begins with the last warps, which have the least else to do.
// The types are as in ExactLogits.
template <typename T, typename Element = void>
__device__ void SumFixedKeys(const SampledQuery& query, int member, int warp, PartMasses& masses) {
  using Exact = ExactLogits<T>;
  const int count = query.stripes.fixed();
  const int warps = Threads() / 32;
#pragma unroll 1
  for (int part = warps - 1 - warp; part < FixedParts(query); part += warps) {
    LogSum own[2];
#pragma unroll 1
    for (int first = part * Exact::kKeys; first < count;
         first += PartMasses::kParts * Exact::kKeys) {
      float logits[4];
      const auto key = [&](int row) { return query.FixedKey(min(first + row, count - 1)); };
      Exact(query, key).template Compute<Element>(member, logits);
      for (int i = 0; i < 4; ++i) {
        if (first + Exact::Row(i / 2) < count) own[i % 2].Add(logits[i]);
      }
    }
    for (int i = 0; i < 2; ++i) {
      const LogSum all = own[i].template OverLanes<4>();
      if (Lane() < 4) masses.parts[part][Exact::Column(i)] = all;
    }
  }
}

}  // namespace winnow::cuda
