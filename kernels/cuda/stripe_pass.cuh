// A pass over the sketches of one stripe, straight from global memory. A warp takes a *chunk* of
// four groups at a time, and gives each of its lanes 32 keys for one head of a quartet.
#pragma once

#include "kernels/cuda/sketch_products.cuh"
#include "kernels/sampled_query.h"

namespace winnow::cuda {

// One lane's part of a chunk.
template <int kSteps>
struct LaneChunk {
  LaneSketches<kSteps> sketches;
  int first_key;     // The position of its group.
  Range candidates;  // Empty past the end of the pass.

  __device__ int position(int nth) const { return first_key + sketches.KeyAt(nth); }

  __device__ void Estimate(const LaneQuery<kSteps>& query, float (&logits)[kLaneKeys]) const {
    const auto line = sketches.LineFor(query);
    // These also undo the factors that `set` and `magnitude` come with.
    const float weight = line.slope * 0x1p101F;
    const float bias = line.slope * -0x1p-49F * query.code_sum;
    sketches.template ForEachKey<4>(
        query.planes, [&](int /*half*/, int nth, float set, float magnitude) {
          logits[nth] = fmaf(magnitude, fmaf(set, weight, bias), line.base);
        });
    if (query.soft_cap == 0) return;
#pragma unroll
    for (float& logit : logits) logit = SoftCap(logit, query.soft_cap);
  }
};

template <int kSteps>
class StripePass {
 public:
  static constexpr int kChunkGroups = DrawShape::kChunkKeys / kGroupTokens;
  static_assert(DrawShape::kChunkKeys == 8 * kLaneKeys);

  // Over every `step`th group.
  __device__ StripePass(const SampledQuery& query, int stripe, int step)
      : query_(query),
        first_(query.stripes.Group(stripe, 0)),
        stride_(step * query.stripes.count),
        groups_(CeilDiv(query.stripes.Groups(stripe), step)) {}

  __device__ int chunks() const { return CeilDiv(groups_, kChunkGroups); }

  // In place of a group past the end comes the last.
  __device__ LaneChunk<kSteps> operator[](int chunk) const {
    const int nth = Nth(chunk);
    const int group = first_ + min(nth, groups_ - 1) * stride_;
    return {{query_.Sketch(group), layout()},
            group * kGroupTokens,
            nth < groups_ ? query_.stripes.candidates : Range{}};
  }

  __device__ void Prefetch(int chunk) const {
    if (Nth(chunk) >= groups_) return;
    const std::byte* sketch = query_.Sketch(first_ + Nth(chunk) * stride_);
    const int bytes = layout().bytes();
    for (int byte = Lane() % 8 * 128; byte < bytes + 128; byte += 8 * 128) {
      PrefetchToL2(sketch + min(byte, bytes - 1));
    }
  }

 private:
  __device__ static int Nth(int chunk) { return kChunkGroups * chunk + Lane() / 8; }
  __device__ SketchLayout layout() const { return query_.pool.geometry.sketch(); }

  const SampledQuery& query_;
  int first_;
  int stride_;
  int groups_;
};

}  // namespace winnow::cuda
