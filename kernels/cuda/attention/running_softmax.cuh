// A warp's softmax over 16 keys at a time, for 8 columns. attend_warp.cuh has the layout.
#pragma once

#include "kernels/cuda/attention/partials.cuh"

namespace winnow::cuda {

// For values of up to 16 * kValueTiles channels.
template <int kValueTiles>
struct RunningSoftmax {
  float reference[2] = {-FLT_MAX, -FLT_MAX};
  float sum[2] = {};  // Of this lane's keys only.
  float output[kValueTiles][4] = {};

  __device__ static int Column(int i) { return Lane() % 4 * 2 + i % 2; }

  // Logits become exp(logit - reference).
  __device__ void Exponentiate(float (&logits)[4]) {
    const float tops[2] = {fmaxf(logits[0], logits[2]), fmaxf(logits[1], logits[3])};
    if (AnyTooFarAhead(tops, reference)) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float decay = Advance(reference[i], LaneMax<4>(tops[i]));
        sum[i] *= decay;
#pragma unroll
        for (auto& tile : output) {
          tile[i] *= decay;
          tile[i + 2] *= decay;
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      logits[i] = Exp2((logits[i] - reference[i % 2]) * kLog2E);
      sum[i % 2] += logits[i];
    }
  }

  // Those, for the product with the values.
  template <typename T>
  __device__ static uint2 AsOperand(const float (&weights)[4]) {
    return {TransposeMatrix(Pack<T>(weights[0], weights[1])),
            TransposeMatrix(Pack<T>(weights[2], weights[3]))};
  }

  // Writes a partial result for each of the first columns. A tile's rows come in two *eighths*, and
  // `channel(eighth)` says which channel the lane has in each.
  template <typename Channel>
  __device__ void Store(float* partials, int columns, const Geometry& g,
                        const Channel& channel) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float whole = LaneSum<4>(sum[i]);
      if (Column(i) >= columns) continue;
      const float factor = Reciprocal(whole);
      float* partial = partials + Column(i) * PagedBatch::PartialFloats(g);
      if (Lane() < 4) partial[g.value_dim] = LogSum{reference[i], whole}.value();
#pragma unroll
      for (int eighth = 0; eighth < 2 * kValueTiles; ++eighth) {
        if (channel(eighth) >= g.value_dim) continue;
        partial[channel(eighth)] = output[eighth / 2][eighth % 2 * 2 + i] * factor;
      }
    }
  }
};

}  // namespace winnow::cuda
