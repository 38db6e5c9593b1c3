// Reads keys, values and queries eight channels at a time, however they are stored.
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/primitives/numeric.cuh"
#include "kernels/page_pool.h"

namespace winnow::cuda {

using Fp8 = __nv_fp8_e4m3;

// The low two of four FP8 codes.
__device__ inline float2 DecodePair(uint32_t codes) {
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(codes), __NV_E4M3));
}

// Loading and widening are apart, so that many loads can be in flight.
template <typename Element>
struct Octet {
  static constexpr bool kScaled = std::is_same_v<Element, Fp8>;

  struct alignas(kScaled ? 8 : 16) Words {
    uint32_t values[2 * sizeof(Element)];
  };
  Words words;
  float scale;

  __device__ static Octet At(const std::byte* row, int index) {
    return {reinterpret_cast<const Words*>(row)[index], 1};
  }
  __device__ static Octet At(StoredRow row, int index) {
    return {reinterpret_cast<const Words*>(row.data)[index], kScaled ? *row.scale : 1};
  }

  __device__ void Widen(float (&x)[8]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = Pair(i);
      x[2 * i] = pair.x;
      x[2 * i + 1] = pair.y;
    }
  }

  // As two 16-bit elements. That is exact for FP8 too.
  template <typename T>
  __device__ uint32_t PairAs(int i) const {
    if constexpr (std::is_same_v<Element, T>) return words.values[i];
    return Pack<T>(Pair(i).x, Pair(i).y);
  }

  __device__ float2 Pair(int i) const {
    const auto& w = words.values;
    if constexpr (kScaled) {
      const float2 pair = DecodePair(w[i / 2] >> i % 2 * 16);
      return {scale * pair.x, scale * pair.y};
    } else if constexpr (std::is_same_v<Element, __half>) {
      return __half22float2(reinterpret_cast<const __half2&>(w[i]));
    } else if constexpr (std::is_same_v<Element, __nv_bfloat16>) {
      return {__uint_as_float(w[i] << 16), __uint_as_float(w[i] & 0xFFFF0000)};
    } else {
      return {__uint_as_float(w[2 * i]), __uint_as_float(w[2 * i + 1])};
    }
  }
};

// Calls `body(Element{})` with the type of the elements in a cache's pages.
template <typename Body>
void ForStoredType(const Geometry& g, const Body& body) {
  g.fp8 ? body(Fp8{}) : ForCacheType(g.dtype, body);
}

// The same two within a kernel, for those that are mostly the same whatever the type.
template <typename Body>
__device__ void WithType(DType dtype, const Body& body) {
  if (dtype == DType::kFloat16) return body(__half{});
  if (dtype == DType::kBFloat16) return body(__nv_bfloat16{});
  return body(float{});
}

template <typename Body>
__device__ void WithStoredType(const Geometry& g, const Body& body) {
  g.fp8 ? body(Fp8{}) : WithType(g.dtype, body);
}

__device__ inline void WidenOctet(const std::byte* row, DType dtype, int index, float (&x)[8]) {
  WithType(dtype, [&]<typename T>(T) { Octet<T>::At(row, index).Widen(x); });
}

// One head of a query, by one warp, for the same warp.
__device__ inline void WidenRow(const std::byte* q, const Geometry& g, float* row) {
#pragma unroll 1
  for (int octet = Lane(); octet < g.head_dim / 8; octet += 32) {
    float x[8];
    WidenOctet(q, g.dtype, octet, x);
    for (int c = 0; c < 8; ++c) row[8 * octet + c] = x[c];
  }
  __syncwarp();
}

__device__ inline void SetElement(std::byte* row, DType dtype, int index, float x) {
  WithType(dtype, [&]<typename T>(T) { reinterpret_cast<T*>(row)[index] = static_cast<T>(x); });
}

}  // namespace winnow::cuda
