// One warpgroup's share of wide attention: 64 keys at a time, for 64 columns and kPanels * 64
// channels of output.
#pragma once

#include "kernels/cuda/attention/warpgroup_softmax.cuh"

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
    Fragment logits[1] = {};
    MultiplyRows<T>(q.from(first_column() / 64 * shape_.key_panels()), keys, shape_.key_panels(),
                    logits[0]);
    float scale = scale_;
    if (soft_cap_ > 0) {
      ForEachElement(logits, [&](float& x, int, int) { x = SoftCap(x * scale_, soft_cap_); });
      scale = 1;
    }
    if (key_weights != nullptr) {
      ForEachElement(logits,
                     [&](float& x, int, int key) { x = fmaf(x, scale, Log(key_weights[key])); });
      scale = 1;
    }
    if (tokens != nullptr) {
      const Range own[2] = {views[column(0)], views[column(1)]};
      ForEachElement(logits, [&](float& x, int half, int key) {
        if (!own[half].contains(tokens[key])) x = -kInfinity;
      });
    }
    const float2 decays = softmax_.Exponentiate(logits, scale);
    if (__any_sync(kWholeWarp, decays.x != 1 || decays.y != 1)) softmax_.Decay(decays);
    AsLeftSide<T>(logits[0], weights);
  }

  __device__ void Accumulate(Tile64 values, const uint4 (&weights)[4]) {
    Tile64 panels[kPanels];
    for (int i = 0; i < kPanels; ++i) panels[i] = panel(values, i);
    MultiplyPanels<T>(weights, panels, softmax_.output);
  }

  // Adds the values that are not finite, whatever their weight, to just the columns that see them.
  __device__ void AccumulateNonFinite(Tile64 values, const int* tokens, const Range* views) {
#pragma unroll 1
    for (int key = 0; key < 64; ++key) {
      const bool seen[2] = {views[column(0)].contains(tokens[key]),
                            views[column(1)].contains(tokens[key])};
      ForEachElement(softmax_.output, [&](float& x, int half, unsigned channel) {
        const Tile64 own = panel(values, channel / 64);
        const auto v = static_cast<float>(own.element<T>(key, channel % 64));
        if (seen[half] && !isfinite(v)) x += v;
      });
    }
  }

  __device__ void Store(const PagedBatch& batch, const BlockTask& task) const {
    softmax_.template Store<T>(batch, task, first_column(), 64 * first_panel());
  }

 private:
  // The second warpgroup takes further columns if the tile has them, and further channels if not.
  __device__ int first_column() const { return shape_.tile_columns > 64 ? Warp() / 4 * 64 : 0; }
  __device__ int first_panel() const { return shape_.tile_columns > 64 ? 0 : Warp() / 4 * kPanels; }
  __device__ int column(int half) const { return first_column() + FragmentRow(half); }
  // Past the last panel, any will do.
  __device__ Tile64 panel(Tile64 values, int i) const {
    return values.from(min(first_panel() + i, shape_.value_panels() - 1));
  }

  const AttentionShape& shape_;
  float scale_;
  float soft_cap_;
  WarpgroupSoftmax<kPanels> softmax_;
};

}  // namespace winnow::cuda
