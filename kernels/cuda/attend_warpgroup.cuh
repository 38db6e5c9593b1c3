// One warpgroup's share of wide attention: a running softmax over 64 keys at a time, for 64 columns
// and kPanels * 64 channels of output. Columns are the rows of its products, so a lane follows two.
#pragma once

#include "kernels/cuda/block_task.cuh"
#include "kernels/cuda/partials.cuh"
#include "kernels/cuda/warpgroup_mma.cuh"

namespace winnow::cuda {

template <typename T, int kPanels>
class WarpgroupAttention {
 public:
  __device__ WarpgroupAttention(const AttentionShape& shape, const Operands& operands)
      : shape_(shape), scale_(operands.scale), soft_cap_(operands.soft_cap) {}

  __device__ bool active(const AttentionTask& task) const {
    return first_column() < task.columns && first_panel() < shape_.value_panels();
  }

  // The keys' weights, as the left side of the second product. `tokens` is null if every column
  // sees every key, and `key_weights` if each key counts once.
  __device__ void Weigh(Tile64 q, Tile64 keys, const int* tokens, const float* key_weights,
                        const Range* views, uint4 (&weights)[4]) {
    Fragment logits = {};
    MultiplyRows<T>(q.from(first_column() / 64 * shape_.key_panels()), keys, shape_.key_panels(),
                    logits);
    // The scale is positive, so it can wait until after the maximum.
    float scale = scale_;
    if (soft_cap_ > 0) {
      ForEach([&](int j, int i) { logits[j][i] = SoftCap(logits[j][i] * scale_, soft_cap_); });
      scale = 1;
    }
    if (key_weights != nullptr) {
      ForEach([&](int j, int i) {
        logits[j][i] = fmaf(logits[j][i], scale, Log(key_weights[Offset(j) + i % 2]));
      });
      scale = 1;
    }
    if (tokens != nullptr) {
      const Range own[2] = {views[column(0)], views[column(1)]};
      ForEach([&](int j, int i) {
        if (!own[i / 2].contains(tokens[Offset(j) + i % 2])) logits[j][i] = -kInfinity;
      });
    }

    float tops[2] = {-kInfinity, -kInfinity};
    ForEach([&](int j, int i) { tops[i / 2] = fmaxf(tops[i / 2], logits[j][i]); });
    for (float& top : tops) top *= scale;
    if (AnyTooFarAhead(tops, reference_)) Rescale(tops);

    const float offsets[2] = {-reference_[0] * kLog2E, -reference_[1] * kLog2E};
    ForEach([&](int j, int i) {
      logits[j][i] = Exp2(fmaf(logits[j][i], scale * kLog2E, offsets[i / 2]));
      sum_[i / 2] += logits[j][i];
    });
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const auto pack = [&](int j, int i) { return Pack<T>(logits[j][i], logits[j][i + 1]); };
      weights[k] = {pack(2 * k, 0), pack(2 * k, 2), pack(2 * k + 1, 0), pack(2 * k + 1, 2)};
    }
  }

  __device__ void Accumulate(Tile64 values, const uint4 (&weights)[4]) {
    Tile64 panels[kPanels];
    for (int i = 0; i < kPanels; ++i) panels[i] = panel(values, i);
    MultiplyPanels<T>(weights, panels, output_);
  }

  // Adds the values that are not finite, whatever their weight, to just the columns that see them.
  __device__ void AccumulateNonFinite(Tile64 values, const int* tokens, const Range* views) {
#pragma unroll 1
    for (int key = 0; key < 64; ++key) {
      const bool seen[2] = {views[column(0)].contains(tokens[key]),
                            views[column(1)].contains(tokens[key])};
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        ForEach([&](int j, int i) {
          const auto v =
              static_cast<float>(panel(values, p).template element<T>(key, Offset(j) + i % 2));
          if (seen[i / 2] && !isfinite(v)) output_[p][j][i] += v;
        });
      }
    }
  }

  // Writes the output, or the split's partial result.
  __device__ void Store(const PagedBatch& batch, const BlockTask& task) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      LogSum total = {reference_[half], LaneSum<1, 4>(sum_[half])};
      if (column(half) >= task.columns) continue;
      const bool first = first_panel() == 0 && Lane() % 4 == 0;
      if (task.run.splits > 1) {
        float* partial = task.PartialAt(batch, column(half));
        if (first) partial[shape_.geometry.value_dim] = total.value();
        ForEachPair(half, Reciprocal(total.sum), [&](int channel, float2 x) {
          *reinterpret_cast<float2*>(partial + channel) = x;
        });
        continue;
      }
      const Destination<T> to(task.ColumnAt(batch, column(half)));
      total.Add(to.sink_logit);
      if (first) *to.lse = total.value();
      const float factor = Exp(reference_[half] - total.largest) * Reciprocal(total.sum);
      ForEachPair(half, factor, [&](int channel, float2 x) {
        *reinterpret_cast<uint32_t*>(to.output + channel) = Pack<T>(x.x, x.y);
      });
    }
  }

 private:
  // Below any logit, and still finite in base 2.
  static constexpr float kLowest = -FLT_MAX / 2;

  // The second warpgroup takes further columns if the tile has them, and further channels if not.
  __device__ int first_column() const { return shape_.tile_columns > 64 ? Warp() / 4 * 64 : 0; }
  __device__ int first_panel() const { return shape_.tile_columns > 64 ? 0 : Warp() / 4 * kPanels; }
  __device__ int column(int half) const {
    return first_column() + Warp() % 4 * 16 + Lane() / 4 + 8 * half;
  }
  // Past the last panel, any will do.
  __device__ Tile64 panel(Tile64 values, int i) const {
    return values.from(min(first_panel() + i, shape_.value_panels() - 1));
  }
  __device__ static int Offset(int j) { return 8 * j + Lane() % 4 * 2; }

  template <typename Body>
  __device__ static void ForEach(const Body& body) {
#pragma unroll
    for (int n = 0; n < 32; ++n) body(n / 4, n % 4);
  }

  template <typename Body>
  __device__ void ForEachPair(int half, float factor, const Body& body) const {
#pragma unroll
    for (int n = 0; n < 8 * kPanels; ++n) {
      const int channel = 64 * first_panel() + Offset(n);
      const float* pair = output_[n / 8][n % 8] + 2 * half;
      if (channel < shape_.geometry.value_dim) body(channel, {factor * pair[0], factor * pair[1]});
    }
  }

  __device__ void Rescale(const float (&tops)[2]) {
    float decays[2];
    for (int half = 0; half < 2; ++half) {
      decays[half] = Advance(reference_[half], LaneMax<1, 4>(tops[half]));
      sum_[half] *= decays[half];
    }
#pragma unroll
    for (Fragment& output : output_) ForEach([&](int j, int i) { output[j][i] *= decays[i / 2]; });
  }

  const AttentionShape& shape_;
  float scale_;
  float soft_cap_;
  float reference_[2] = {kLowest, kLowest};
  float sum_[2] = {};  // Of this lane's keys only.
  Fragment output_[kPanels] = {};
};

}  // namespace winnow::cuda
