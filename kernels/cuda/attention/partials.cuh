// Softmaxes in progress, and merging their results: of a block's warps, and of a tile's splits.
#pragma once

#include "kernels/attention_task.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/numeric.cuh"

namespace winnow::cuda {

// Weights are exp(logit - reference). The reference trails the largest logit, and moves only when
// that gets too far ahead, which spares most steps their shuffles and the rescaling (an idea from
// FlashAttention-4). A lane follows two columns.
__device__ inline bool AnyTooFarAhead(const float (&tops)[2], const float (&references)[2]) {
  constexpr float kHeadroom = 5;
  return __any_sync(kWholeWarp,
                    tops[0] > references[0] + kHeadroom || tops[1] > references[1] + kHeadroom);
}

// Moves a reference up to `top`, and returns the factor for what was summed before.
__device__ inline float Advance(float& reference, float top) {
  const float before = reference;
  reference = fmaxf(reference, top);
  return Exp(before - reference);
}

// A column that has seen nothing gets zeros.
__device__ inline float Reciprocal(float sum) { return sum == 0 ? 0 : __fdividef(1, sum); }

// Where a column's result goes.
template <typename T>
struct Destination {
  T* output;
  float* lse;
  float sink_logit;

  __device__ explicit Destination(const Column& column)
      : output(reinterpret_cast<T*>(column.output())),
        lse(column.lse()),
        sink_logit(column.sink_logit()) {}
};

// One column's partial results, `stride` floats apart. A warp handles them together.
struct Partials {
  const float* data;
  int stride;
  int count;
  int value_dim;

  // Calls `store(channel, float4)` with the merged values, and returns the log of their mass.
  // kBatch results are loaded at a time.
  template <int kBatch, typename Store>
  __device__ float Merge(float sink_logit, const Store& store) const {
    LogSum total;
#pragma unroll 1
    for (int first = 0; first < value_dim; first += 4 * 32) {
      const int channel = min(first + 4 * Lane(), value_dim - 4);
      total = LogSum::Of(sink_logit);
      float4 sum = {};
      const float* values = data + channel;
      const float* mass = data + value_dim;
      int left = count;
#pragma unroll 1
      do {
        float masses[kBatch];
        float4 parts[kBatch];
        float top = -FLT_MAX;
#pragma unroll
        for (int i = 0; i < kBatch; ++i, values += stride, mass += stride) {
          parts[i] = i < left ? *reinterpret_cast<const float4*>(values) : float4{};
          masses[i] = i < left ? *mass : -kInfinity;
          top = fmaxf(top, masses[i]);
        }
        const float decay = Advance(total.largest, top);
        total.sum *= decay;
        sum = Scaled(sum, decay);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const float share = Exp(masses[i] - total.largest);
          total.sum += share;
          sum = Scaled(parts[i], share, sum);
        }
        left -= kBatch;
      } while (left > 0);
      if (channel == first + 4 * Lane()) store(channel, Scaled(sum, Reciprocal(total.sum)));
    }
    return total.value();
  }

  // Into one partial result.
  template <int kBatch>
  __device__ void MergeInto(float* partial) const {
    const float mass = Merge<kBatch>(-kInfinity, [&](int channel, float4 x) {
      *reinterpret_cast<float4*>(partial + channel) = x;
    });
    if (Lane() == 0) partial[value_dim] = mass;
  }

  template <int kBatch, typename T>
  __device__ void Finish(const Destination<T>& to) const {
    const float lse = Merge<kBatch>(to.sink_logit, [&](int channel, float4 x) {
      struct alignas(4 * sizeof(T)) Four {
        T values[4];
      };
      *reinterpret_cast<Four*>(to.output + channel) = {{T(x.x), T(x.y), T(x.z), T(x.w)}};
    });
    if (Lane() == 0) *to.lse = lse;
  }

  __device__ static float4 Scaled(float4 x, float by, float4 plus = {}) {
    return {x.x * by + plus.x, x.y * by + plus.y, x.z * by + plus.z, x.w * by + plus.w};
  }
};

}  // namespace winnow::cuda
