// The weights of a warp's drawn keys, from their true logits. See docs/selection.md.
#pragma once

#include "kernels/cuda/primitives/numeric.cuh"
#include "kernels/selection/sampling.h"

namespace winnow::cuda {

// For kTiles tiles of 16 keys, each laid out as in ExactLogits. So four lanes follow the same keys,
// for two heads each.
template <int kTiles>
class KeyWeights {
 public:
  // For eight heads. The arguments say whether the lane's ith is there, and what its bar is.
  template <typename Present, typename Bar>
  __device__ void Add(const float (&logits)[kTiles][4], const Present& present, const Bar& bar) {
    const HeadBar bars[2] = {bar(0), bar(1)};
#pragma unroll
    for (int key = 0; key < kKeys; ++key) {
      float leads[2];
      for (int i = 0; i < 2; ++i) {
        leads[i] = present(i) ? logits[key / 2][key % 2 * 2 + i] - bars[i].logit : -kInfinity;
      }
      TrueShare& share = shares_[key];
      const float top = LaneMax<1, 4>(fmaxf(share.largest, fmaxf(leads[0], leads[1])));
      const float decay = Exp(share.largest - top);
      const float parts[2] = {Exp(leads[0] - top), Exp(leads[1] - top)};
      share = {top, fmaf(decay, share.sum, __fadd_rn(parts[0], parts[1])),
               fmaf(decay, share.noise, fmaf(parts[0], bars[0].noise, parts[1] * bars[1].noise))};
    }
  }

  // Once all heads are in, by the whole warp. Each lane names a key, and gives its magnitude.
  __device__ float OfKey(int key, float magnitude) const {
    TrueShare own;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const float sum = LaneSum<1, 4>(shares_[i].sum);
      const float noise = LaneSum<1, 4>(shares_[i].noise);
      if (Lane() % kKeys == i) own = {shares_[i].largest, sum, noise};
    }
    const auto fetch = [&](float x) { return __shfl_sync(kWholeWarp, x, key % 8 * 4 + key / 8); };
    return TrueShare{fetch(own.largest), fetch(own.sum), fetch(own.noise)}.Weight(magnitude);
  }

 private:
  static constexpr int kKeys = 2 * kTiles;  // Of a lane.

  // The four lanes agree on each `largest`, and have a part each of the sums.
  TrueShare shares_[kKeys];
};

}  // namespace winnow::cuda
