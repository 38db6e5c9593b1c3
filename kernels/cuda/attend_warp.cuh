// One warp's share of attention: a running softmax over 16 keys at a time.
//
// Both products are transposed, logits' = K Q' and output' = V' P', so that keys and channels fill
// the mma's 16 rows and a GQA group needs only its 8 columns. Element i of a fragment belongs to
// row `lane / 4 + 8 * (i / 2)` and column `2 * (lane % 4) + i % 2`.
#pragma once

#include "kernels/cuda/numeric.cuh"

namespace winnow::cuda {

// Rows in shared memory.
struct Rows {
  const std::byte* data;
  int stride;
  int dim;

  __device__ const std::byte* operator[](int row) const { return data + row * stride; }
};

template <typename T, int kValueTiles, int kColumnTiles>
class WarpAttention {
 public:
  __device__ WarpAttention(float scale, float soft_cap) : scale_(scale), soft_cap_(soft_cap) {
    for (auto& pair : reference_) pair[0] = pair[1] = -FLT_MAX;
  }

  // `tokens` are the 16 keys' and `views` the columns'.
  __device__ void Attend(Rows q, Rows keys, Rows values, const int* tokens, const Range* views,
                         Range seen_by_all) {
    const int token[2] = {tokens[Lane() / 4], tokens[Lane() / 4 + 8]};
    if (__all_sync(kWholeWarp, token[0] < 0 && token[1] < 0)) return;
    const bool masked =
        __any_sync(kWholeWarp, !seen_by_all.contains(token[0]) || !seen_by_all.contains(token[1]));

    Fragments weights = {};
    Multiply(keys, q, weights);
    ForEach([&](int tile, int i) { weights[tile][i] *= scale_; });
    if (soft_cap_ > 0) {
      ForEach([&](int tile, int i) { weights[tile][i] = SoftCap(weights[tile][i], soft_cap_); });
    }
    if (masked) {
      ForEach([&](int tile, int i) {
        if (!views[Column(tile, i)].contains(token[i / 2])) weights[tile][i] = -kInfinity;
      });
    }
    Exponentiate(weights);

    // A value that only some columns see must not reach the others even as 0 * NaN.
    if constexpr (!std::is_same_v<T, float>) {
      if (!masked || AllFinite(values)) return AccumulateOnTensorCores(values, weights);
    }
    AccumulateOneByOne(values, weights);
  }

  // Writes a partial result per column, `stride` floats apart.
  __device__ void Store(float* partials, int stride, int value_dim) {
    ForEach([&](int tile, int i) {
      if (i >= 2) return;
      const float sum = LaneSum<4>(sum_[tile][i]);
      const float factor = sum == 0 ? 0 : 1 / sum;
      float* partial = partials + Column(tile, i) * stride;
      if (Lane() < 4) partial[value_dim] = reference_[tile][i] + logf(sum);
#pragma unroll
      for (int eighth = 0; eighth < 2 * kValueTiles; ++eighth) {
        if (8 * eighth >= value_dim) break;
        partial[8 * eighth + Lane() / 4] = output_[eighth / 2][tile][eighth % 2 * 2 + i] * factor;
      }
    });
  }

 private:
  using Fragments = float[kColumnTiles][4];

  // Weights may reach e to this power before the sums are rescaled.
  static constexpr float kHeadroom = 5;

  __device__ static int Column(int tile, int i) { return 8 * tile + Lane() % 4 * 2 + i % 2; }

  template <typename Body>
  __device__ static void ForEach(const Body& body) {
#pragma unroll
    for (int tile = 0; tile < kColumnTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 4; ++i) body(tile, i);
    }
  }

  __device__ static void Multiply(Rows keys, Rows q, Fragments& products) {
    if constexpr (std::is_same_v<T, float>) {
      for (int chunk = 0; chunk < keys.dim / 4; ++chunk) {
        ForEach([&](int tile, int i) {
          const auto a = Chunk<T>::At(keys[Lane() / 4 + i / 2 * 8], chunk);
          const auto b = Chunk<T>::At(q[Column(tile, i)], chunk);
          products[tile][i] += a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
        });
      }
    } else {
      const std::byte* key = keys[Lane() % 16] + Lane() / 16 * 16;
      const std::byte* query = q[Lane() % 8] + Lane() / 8 % 2 * 16;
#pragma unroll 4
      for (int byte = 0; byte < 2 * keys.dim; byte += 32) {
        const uint4 a = LoadFourMatrices(key + byte);
#pragma unroll
        for (int tile = 0; tile < kColumnTiles; ++tile) {
          Mma<T>(a, LoadTwoMatrices(query + 8 * tile * q.stride + byte), products[tile]);
        }
      }
    }
  }

  // Logits become exp(logit - reference). The reference trails the largest logit, and moves only
  // when that gets too far ahead, which spares most steps their shuffles and the rescaling (an idea
  // from FlashAttention-4).
  __device__ void Exponentiate(Fragments& logits) {
    bool ahead = false;
    ForEach(
        [&](int tile, int i) { ahead |= logits[tile][i] > reference_[tile][i % 2] + kHeadroom; });
    if (__any_sync(kWholeWarp, ahead)) {
      ForEach([&](int tile, int i) {
        if (i >= 2) return;
        float& reference = reference_[tile][i];
        const float top = fmaxf(reference, LaneMax<4>(fmaxf(logits[tile][i], logits[tile][i + 2])));
        const float decay = __expf(reference - top);
        reference = top;
        sum_[tile][i] *= decay;
#pragma unroll
        for (Fragments& output : output_) {
          output[tile][i] *= decay;
          output[tile][i + 2] *= decay;
        }
      });
    }
    ForEach([&](int tile, int i) {
      logits[tile][i] = Exp2((logits[tile][i] - reference_[tile][i % 2]) * kLog2E);
      sum_[tile][i % 2] += logits[tile][i];
    });
  }

  __device__ static bool AllFinite(Rows values) {
    float zero = 0;
    for (int chunk = Lane() % 2; chunk < values.dim / Chunk<T>::kSize; chunk += 2) {
      const auto v = Chunk<T>::At(values[Lane() / 2], chunk);
      for (int c = 0; c < Chunk<T>::kSize; ++c) zero += 0 * v[c];
    }
    return __all_sync(kWholeWarp, zero == 0);
  }

  __device__ void AccumulateOnTensorCores(Rows values, const Fragments& weights) {
    uint2 p[kColumnTiles];
#pragma unroll
    for (int tile = 0; tile < kColumnTiles; ++tile) {
      p[tile] = {TransposeMatrix(Pack<T>(weights[tile][0], weights[tile][1])),
                 TransposeMatrix(Pack<T>(weights[tile][2], weights[tile][3]))};
    }
    const std::byte* value = values[Lane() % 8 + Lane() / 16 * 8] + Lane() / 8 % 2 * 16;
#pragma unroll
    for (int v = 0; v < kValueTiles; ++v) {
      if (16 * v >= values.dim) break;
      const uint4 a = LoadFourMatricesTransposed(value + 32 * v);
#pragma unroll
      for (int tile = 0; tile < kColumnTiles; ++tile) Mma<T>(a, p[tile], output_[v][tile]);
    }
  }

  __device__ void AccumulateOneByOne(Rows values, const Fragments& weights) {
#pragma unroll 1
    for (int key = 0; key < 16; ++key) {
      const T* value = reinterpret_cast<const T*>(values[key]) + Lane() / 4;
      ForEach([&](int tile, int i) {
        if (i >= 2) return;
        const float p = __shfl_sync(kWholeWarp, key < 8 ? weights[tile][i] : weights[tile][i + 2],
                                    key % 8 * 4 + Lane() % 4);
#pragma unroll
        for (int eighth = 0; eighth < 2 * kValueTiles; ++eighth) {
          if (8 * eighth >= values.dim) break;
          const auto v = static_cast<float>(value[8 * eighth]);
          output_[eighth / 2][tile][eighth % 2 * 2 + i] += p * (p == 0 ? 0 : v);
        }
      });
    }
  }

  float scale_;
  float soft_cap_;
  float reference_[kColumnTiles][2];
  float sum_[kColumnTiles][2] = {};  // Of this lane's keys only.
  Fragments output_[kValueTiles] = {};
};

}  // namespace winnow::cuda
