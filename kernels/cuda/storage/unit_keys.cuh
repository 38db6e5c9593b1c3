// One head's keys in a unit, for the block of threads that represents them.
#pragma once

#include "kernels/cuda/primitives/find.cuh"
#include "kernels/cuda/primitives/octet.cuh"
#include "kernels/selection/sketch.h"

namespace winnow::cuda {

class UnitKeys {
 public:
  // The grid is of the batch's completed units times KV heads. It may have more blocks than that.
  __device__ static bool Exist(const PagedBatch& batch) {
    return blockIdx.x / batch.geometry().kv_heads < batch.work().units;
  }
  __device__ explicit UnitKeys(const PagedBatch& batch) : g_(batch.geometry()), kv_(batch.pool.kv) {
    const auto index = static_cast<int>(blockIdx.x / g_.kv_heads);
    const auto head = static_cast<int>(blockIdx.x % g_.kv_heads);
    const PlannedWrite& write = WarpFind::Write(batch, &PlannedWrite::units_before, index);
    const int unit = write.Unit(g_, index);
    first_ = batch.pool.Token(batch.TablesOf(write), head, unit * g_.unit_tokens()).key;
    representation_ = batch.pool.Unit(batch.TablesOf(write), head, unit);
    scales_ = batch.OperandsOf(write).channel_scales.of(g_, head);
  }

  __device__ Address representation() const { return representation_; }
  __device__ ChannelScales scales() const { return scales_; }
  __device__ StoredRow operator[](int i) const { return kv_.KeyAfter(first_, i); }

  // Folds each channel of the keys into `result[channel]`, and calls `keep(key, index, octet)`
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
        if (key < end) keep(key, octet, batch[i]);
        for (int c = 0; c < 8; ++c)
          own[c] = combine(own[c], key < end ? Representable(x[c]) : identity);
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

 private:
  const Geometry& g_;
  const KvArrays& kv_;
  StoredRow first_;
  Address representation_;
  ChannelScales scales_;
};

}  // namespace winnow::cuda
