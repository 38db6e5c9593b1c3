// The true logits of a few keys, straight from global memory.
#pragma once

#include "kernels/cuda/primitives/octet.cuh"
#include "kernels/selection/sampled_query.h"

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

  // For the query heads from this one on. Element is the pages' type, if that is known.
  template <typename Element = void>
  __device__ void Compute(int member, float (&logits)[4]) const {
    for (float& logit : logits) logit = 0;
    if constexpr (std::is_void_v<Element>) {
      query_.pool.geometry.fp8 ? Multiply<Fp8>(member, logits) : Multiply<T>(member, logits);
    } else {
      Multiply<Element>(member, logits);
    }
    Finish(query_, logits);
  }

  // The parts of that, for keys that are at hand. Both ways round the same, so a key's weight does
  // not depend on the kernel.
  //
  // The lane's ith octet of every 16. An mma sums over channels, so any order of them will do that
  // is the same on both sides. This one keeps the banks of shared memory apart.
  __device__ static int LaneOctet(int i) { return Lane() % 4 * 2 + i % 2 + i / 2 * 8; }
  template <typename Element>
  __device__ static void AddProducts(const Octet<Element> (&keys)[2], uint4 q,
                                     float (&products)[4]) {
    const auto pair = [&](int half, int n) { return keys[half].template PairAs<T>(n); };
    Mma<T>({pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)}, {q.x, q.y}, products);
    Mma<T>({pair(0, 2), pair(1, 2), pair(0, 3), pair(1, 3)}, {q.z, q.w}, products);
  }
  __device__ static void Finish(const SampledQuery& query, float (&products)[4]) {
    for (float& x : products) x = __fmul_rn(x, query.scale);
    if (query.soft_cap == 0) return;
    for (float& x : products) x = SoftCap(x, query.soft_cap);
  }

 private:
  template <typename Element>
  __device__ void Multiply(int member, float (&products)[4]) const {
    const int octets = query_.pool.geometry.head_dim / 8;
    if constexpr (std::is_same_v<T, float>) {
      const std::byte* heads[2] = {query_.q(member + Column(0)), query_.q(member + Column(1))};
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
      constexpr int kLoads = 4;
      const auto* head = reinterpret_cast<const uint4*>(query_.q(member + Lane() / 4));
#pragma unroll 1
      for (int first = 0; first < octets; first += 4 * kLoads) {
        Octet<Element> keys[kLoads][2] = {};
        uint4 b[kLoads] = {};
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const int octet = first + LaneOctet(i);
          if (octet >= octets) continue;
          for (int half = 0; half < 2; ++half)
            keys[i][half] = Octet<Element>::At(keys_[half], octet);
          b[i] = head[octet];
        }
#pragma unroll
        for (int i = 0; i < kLoads; ++i) AddProducts(keys[i], b[i], products);
      }
    }
  }

  const SampledQuery& query_;
  StoredRow keys_[2];
};

}  // namespace winnow::cuda
