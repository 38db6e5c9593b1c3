// One warp's share of narrow attention: a running softmax over 16 keys at a time, for 8 columns.
//
// Both products are transposed, logits' = K Q' and output' = V' P', so that keys and channels fill
// the mma's 16 rows and the query heads need only its 8 columns. Element i of a fragment belongs to
// row `lane / 4 + 8 * (i / 2)` and column `2 * (lane % 4) + i % 2`.
#pragma once

#include "kernels/cuda/attention/running_softmax.cuh"
#include "kernels/cuda/primitives/panels.cuh"

namespace winnow::cuda {

// For values of up to 16 * kValueTiles channels.
template <typename T, int kValueTiles>
class WarpAttention {
 public:
  using Keys = Panels<AttentionShape::kNarrowKeys>;
  using Columns = Panels<AttentionShape::kNarrowColumns>;

  __device__ WarpAttention(const AttentionShape& shape, const Operands& operands)
      : shape_(shape), scale_(operands.scale), soft_cap_(operands.soft_cap) {}

  // `tokens` and any `key_weights` are the 16 keys', and `views` the columns'.
  __device__ void Attend(Columns q, Keys keys, const int* tokens, const float* key_weights,
                         const Range* views, Range seen_by_all) {
    const int token[2] = {tokens[Lane() / 4], tokens[Lane() / 4 + 8]};
    if (__all_sync(kWholeWarp, token[0] < 0 && token[1] < 0)) return;

    float weights[4] = {};
    Multiply(keys, q, weights);
    bool contested = false;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weights[i] = SoftCap(weights[i] * scale_, soft_cap_);
      if (key_weights != nullptr) weights[i] += Log(key_weights[Lane() / 4 + i / 2 * 8]);
      if (seen_by_all.contains(token[i / 2])) continue;
      contested |= token[i / 2] >= 0;
      if (!views[Softmax::Column(i)].contains(token[i / 2])) weights[i] = -kInfinity;
    }
    softmax_.Exponentiate(weights);

    // A value that only some columns see must not reach the others even as 0 * NaN.
    const Keys values = keys.from(shape_.first_value_panel());
    if constexpr (!std::is_same_v<T, float>) {
      if (!__any_sync(kWholeWarp, contested) || AllFinite(values)) {
        return AccumulateOnTensorCores(values, weights);
      }
    }
    AccumulateOneByOne(values, weights);
  }

  // Writes a partial result per column.
  __device__ void Store(float* partials) const {
    softmax_.Store(partials, AttentionShape::kNarrowColumns, shape_.geometry, Channel);
  }

 private:
  using Softmax = RunningSoftmax<kValueTiles>;

  __device__ static int Channel(int eighth) { return 8 * eighth + Lane() / 4; }
  __device__ int value_dim() const { return shape_.geometry.value_dim; }

  __device__ void Multiply(Keys keys, Columns q, float (&products)[4]) const {
    if constexpr (std::is_same_v<T, float>) {
      for (int chunk = 0; chunk < shape_.geometry.head_dim / 4; ++chunk) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Chunk<T> a = keys.chunk<T>(Lane() / 4 + i / 2 * 8, chunk);
          const Chunk<T> b = q.chunk<T>(Softmax::Column(i), chunk);
          products[i] += a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
        }
      }
    } else {
      float others[4] = {};  // Two chains of mma are half as long.
#pragma unroll 2
      for (int panel = 0; panel < shape_.key_panels(); ++panel) {
#pragma unroll
        for (int chunk = 0; chunk < kPanelChunks; chunk += 4) {
          const auto key = [&](int first) {
            return LoadFourMatrices(keys.from(panel).at(Lane() % 16, first + Lane() / 16));
          };
          const uint4 b = LoadFourMatrices(q.from(panel).at(Lane() % 8, chunk + Lane() / 8));
          Mma<T>(key(chunk), {b.x, b.y}, products);
          Mma<T>(key(chunk + 2), {b.z, b.w}, others);
        }
      }
      for (int i = 0; i < 4; ++i) products[i] += others[i];
    }
  }

  __device__ bool AllFinite(Keys values) const {
    bool finite = true;
    for (int chunk = Lane() / 16; chunk < value_dim() / Chunk<T>::kSize; chunk += 2) {
      finite &= values.chunk<T>(Lane() % 16, chunk).finite();
    }
    return __all_sync(kWholeWarp, finite);
  }

  __device__ void AccumulateOnTensorCores(Keys values, const float (&weights)[4]) {
    const uint2 p = Softmax::template AsOperand<T>(weights);
#pragma unroll
    for (int panel = 0; panel < kValueTiles / 4; ++panel) {
      if (panel >= shape_.value_panels()) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const std::byte* row =
            values.from(panel).at(Lane() % 8 + Lane() / 16 * 8, 2 * i + Lane() / 8 % 2);
        Mma<T>(LoadFourMatricesTransposed(row), p, softmax_.output[4 * panel + i]);
      }
    }
  }

  __device__ void AccumulateOneByOne(Keys values, const float (&weights)[4]) {
#pragma unroll 1
    for (int key = 0; key < 16; ++key) {
      float p[2];
      for (int i = 0; i < 2; ++i) {
        p[i] = __shfl_sync(kWholeWarp, key < 8 ? weights[i] : weights[i + 2],
                           key % 8 * 4 + Lane() % 4);
      }
#pragma unroll
      for (int eighth = 0; eighth < 2 * kValueTiles; ++eighth) {
        if (8 * eighth >= value_dim()) break;
        const auto v = static_cast<float>(values.element<T>(key, Channel(eighth)));
        for (int i = 0; i < 2; ++i) {
          softmax_.output[eighth / 2][eighth % 2 * 2 + i] += p[i] * (p[i] == 0 ? 0 : v);
        }
      }
    }
  }

  const AttentionShape& shape_;
  float scale_;
  float soft_cap_;
  Softmax softmax_;
};

}  // namespace winnow::cuda
