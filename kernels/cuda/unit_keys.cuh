// The keys of a block's unit and head, for the kernels that represent them.
#pragma once

#include "kernels/cuda/octet.cuh"

namespace winnow::cuda {

class UnitKeys {
 public:
  // The grid is of units times KV heads.
  __device__ UnitKeys(const Geometry& g, const Unit* units)
      : unit(units[blockIdx.x / g.kv_heads]),
        head(static_cast<int>(blockIdx.x % g.kv_heads)),
        g_(g) {
    __shared__ Address blocks[kGroupTokens / 16];
    if (head == 0 && Thread() == 0) *unit.table_entry = unit.page;
    first_token_ = unit.index * g.unit_tokens();
    if (const int i = Thread() * g.block_size; i < g.unit_tokens()) {
      blocks[Thread()] = g.block(unit.pages, head, first_token_ + i);
    }
    blocks_ = blocks;
    __syncthreads();
  }

  __device__ StoredRow operator[](int i) const {
    return g_.key(blocks_[i >> g_.block_shift()], first_token_ + i);
  }

  // Folds each channel of the keys into `result[channel]`, and calls `keep(key, channel, float[8])`
  // with all that it reads. `result` is shared, and has room for 8 floats per thread.
  template <typename Element, typename Combine, typename Keep>
  __device__ void Fold(float identity, const Combine& combine, float* result,
                       const Keep& keep) const {
    constexpr int kBatch = sizeof(Element) == 4 ? 4 : 8;
    const int octets = g_.head_dim / 8;
    const int abreast = Threads() / octets;
    const int octet = Thread() % octets;
    float own[8];
    for (float& x : own) x = identity;
    const int end = Thread() / octets < abreast ? g_.unit_tokens() : 0;
#pragma unroll 1
    for (int first = Thread() / octets; first < end; first += kBatch * abreast) {
      Octet<Element> batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        batch[i] = Octet<Element>::At((*this)[min(first + i * abreast, end - 1)], octet);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        // With a branch here, the compiler would put each load off until it is needed.
        const int key = first + i * abreast;
        float x[8];
        batch[i].Widen(x);
        if (key < end) keep(key, 8 * octet, x);
        for (int c = 0; c < 8; ++c) own[c] = combine(own[c], key < end ? x[c] : identity);
      }
    }

    for (int c = 0; c < 8; ++c) result[8 * Thread() + c] = own[c];
    __syncthreads();
#pragma unroll 1
    for (int c = Thread(); c < g_.head_dim; c += Threads()) {
      float folded = result[c];
#pragma unroll 4
      for (int i = 1; i < abreast; ++i) folded = combine(folded, result[i * g_.head_dim + c]);
      result[c] = folded;
    }
    __syncthreads();
  }

  const Unit unit;
  const int head;

 private:
  const Geometry& g_;
  int first_token_;
  const Address* blocks_;
};

}  // namespace winnow::cuda
