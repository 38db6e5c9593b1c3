// The true logits of a few keys, straight from global memory.
#pragma once

#include "kernels/cuda/octet.cuh"
#include "kernels/sampled_query.h"

namespace winnow::cuda {

// A warp's 16 keys, for 8 query heads at a time. Element i of a lane's logits is for the key in
// `Row(i / 2)` and the head in `Column(i % 2)`. T is the type of q.
template <typename T>
class ExactLogits {
 public:
  static constexpr int kKeys = 16;
  static constexpr int kHeads = 8;

  __device__ static int Row(int half) { return Lane() / 4 + 8 * half; }
  __device__ static int Column(int i) { return Lane() % 4 * 2 + i; }

  // `key(row)` says where each key is.
  template <typename Key>
  __device__ ExactLogits(const SampledQuery& query, const Key& key)
      : query_(query), keys_{key(Row(0)), key(Row(1))} {}

  // For the heads from this member of the group on. The group's last stands in for any missing.
  __device__ void Compute(int member, float (&logits)[4]) const {
    for (float& logit : logits) logit = 0;
    query_.pool.geometry.fp8 ? Multiply<Fp8>(member, logits) : Multiply<T>(member, logits);
    for (float& logit : logits) {
      logit = SoftCap(logit * query_.operands.scale, query_.operands.soft_cap);
    }
  }

 private:
  __device__ const std::byte* q(int member) const {
    return query_.q(min(member, query_.group - 1));
  }

  // Eight channels of a key, as attention will have them.
  template <typename Element>
  __device__ static uint4 Narrowed(StoredRow key, int index) {
    const auto octet = Octet<Element>::At(key, index);
    if constexpr (std::is_same_v<Element, T>) {
      return __builtin_bit_cast(uint4, octet.words);
    } else {
      const auto pack = [&](int i) { return Pack<T>(octet.Pair(i).x, octet.Pair(i).y); };
      return {pack(0), pack(1), pack(2), pack(3)};
    }
  }

  template <typename Element>
  __device__ void Multiply(int member, float (&products)[4]) const {
    const int octets = query_.pool.geometry.head_dim / 8;
    if constexpr (std::is_same_v<T, float>) {
      const std::byte* heads[2] = {q(member + Column(0)), q(member + Column(1))};
#pragma unroll 1
      for (int octet = 0; octet < octets; ++octet) {
        float a[2][8];
        float b[2][8];
        for (int i = 0; i < 2; ++i) {
          Octet<Element>::At(keys_[i], octet).Widen(a[i]);
          Octet<float>::At(heads[i], octet).Widen(b[i]);
        }
        for (int n = 0; n < 32; ++n) products[n % 4] += a[n % 4 / 2][n / 4] * b[n % 2][n / 4];
      }
    } else {
      // An mma sums over channels, so any order of them will do that is the same on both sides.
      constexpr int kLoads = 4;
      const auto* head = reinterpret_cast<const uint4*>(q(member + Lane() / 4));
#pragma unroll 1
      for (int first = 0; first < octets; first += 4 * kLoads) {
        uint4 upper[kLoads] = {};
        uint4 lower[kLoads] = {};
        uint4 b[kLoads] = {};
#pragma unroll
        for (int i = 0, octet = first + Lane() % 4; i < kLoads; ++i, octet += 4) {
          if (octet >= octets) break;
          upper[i] = Narrowed<Element>(keys_[0], octet);
          lower[i] = Narrowed<Element>(keys_[1], octet);
          b[i] = head[octet];
        }
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          Mma<T>({upper[i].x, lower[i].x, upper[i].y, lower[i].y}, {b[i].x, b[i].y}, products);
          Mma<T>({upper[i].z, lower[i].z, upper[i].w, lower[i].w}, {b[i].z, b[i].w}, products);
        }
      }
    }
  }

  const SampledQuery& query_;
  StoredRow keys_[2];
};

}  // namespace winnow::cuda
