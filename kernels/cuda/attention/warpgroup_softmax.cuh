// A warpgroup's running softmax, for 64 columns and kPanels * 64 channels of output. Columns are
// the rows of its products, so a lane follows two.
#pragma once

#include "kernels/cuda/attention/block_task.cuh"
#include "kernels/cuda/attention/partials.cuh"
#include "kernels/cuda/primitives/warpgroup_mma.cuh"

namespace winnow::cuda {

template <int kPanels>
struct WarpgroupSoftmax {
  // Below any logit, and still finite in base 2.
  static constexpr float kLowest = -FLT_MAX / 2;

  float reference[2] = {kLowest, kLowest};
  float sum[2] = {};  // Of this lane's keys only.
  Fragment output[kPanels] = {};

  // Each x becomes exp(scale * x - reference). It returns what the output must then be multiplied
  // by, which is mostly 1. The scale is positive, so it can wait until after the maximum.
  template <int kFragments>
  __device__ float2 Exponentiate(Fragment (&logits)[kFragments], float scale) {
    float tops[2] = {-kInfinity, -kInfinity};
    ForEachElement(logits, [&](float x, int half, int) { tops[half] = fmaxf(tops[half], x); });
    for (float& top : tops) top *= scale;
    float decays[2] = {1, 1};
    if (AnyTooFarAhead(tops, reference)) {
      for (int half = 0; half < 2; ++half) {
        decays[half] = Advance(reference[half], LaneMax<1, 4>(tops[half]));
        sum[half] *= decays[half];
      }
    }
    const float offsets[2] = {-reference[0] * kLog2E, -reference[1] * kLog2E};
    ForEachElement(logits, [&](float& x, int half, int) {
      x = Exp2(fmaf(x, scale * kLog2E, offsets[half]));
      sum[half] += x;
    });
    return {decays[0], decays[1]};
  }

  __device__ void Decay(float2 decays) {
    ForEachElement(output, [&](float& x, int half, int) { x *= half == 0 ? decays.x : decays.y; });
  }

  // Calls `body(channel, float2)` with the lane's output for one of its columns, times the factor.
  template <typename Body>
  __device__ void ForEachPair(int half, float factor, int channels, const Body& body) const {
#pragma unroll
    for (int n = 0; n < 8 * kPanels; ++n) {
      const float* pair = output[n / 8][n % 8] + 2 * half;
      if (FragmentColumn(n) < channels)
        body(FragmentColumn(n), float2{factor * pair[0], factor * pair[1]});
    }
  }

  // Writes the output, or the split's partial result.
  template <typename T>
  __device__ void Store(const PagedBatch& batch, const BlockTask& task, int first_column,
                        int first_channel) const {
    const int value_dim = batch.geometry().value_dim;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto for_each_pair = [&](float factor, const auto& body) {
        ForEachPair(half, factor, value_dim - first_channel,
                    [&](int channel, float2 x) { body(first_channel + channel, x); });
      };
      LogSum total = {reference[half], LaneSum<1, 4>(sum[half])};
      const int column = first_column + FragmentRow(half);
      if (column >= task.columns) continue;
      const bool first = first_channel == 0 && Lane() % 4 == 0;
      if (task.run.splits > 1) {
        float* partial = task.PartialAt(batch, column);
        if (first) partial[value_dim] = total.value();
        for_each_pair(Reciprocal(total.sum), [&](int channel, float2 x) {
          *reinterpret_cast<float2*>(partial + channel) = x;
        });
        continue;
      }
      const Destination<T> to(task.ColumnAt(batch, column));
      total.Add(to.sink_logit);
      if (first) *to.lse = total.value();
      const float factor = Exp(reference[half] - total.largest) * Reciprocal(total.sum);
      for_each_pair(factor, [&](int channel, float2 x) {
        *reinterpret_cast<uint32_t*>(to.output + channel) = Pack<T>(x.x, x.y);
      });
    }
  }
};

}  // namespace winnow::cuda
