// Element types, and the small sums that most kernels need.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cfloat>
#include <limits>
#include <numbers>
#include <type_traits>

#include "kernels/cuda/ptx.cuh"
#include "kernels/step.h"

namespace winnow::cuda {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = std::numbers::log2e_v<float>;
inline constexpr float kLn2 = std::numbers::ln2_v<float>;

// The type in which arithmetic on a T is done.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `body(T{})` with the element type of a cache.
template <typename Body>
void ForCacheType(DType dtype, const Body& body) {
  if (dtype == DType::kFloat16) return body(__half{});
  if (dtype == DType::kBFloat16) return body(__nv_bfloat16{});
  return body(float{});
}

template <typename Body>
void ForFloatType(DType dtype, const Body& body) {
  dtype == DType::kFloat64 ? body(double{}) : ForCacheType(dtype, body);
}

// What one 16-byte access holds.
template <typename T>
struct alignas(16) Chunk {
  static constexpr int kSize = 16 / sizeof(T);
  T values[kSize];

  __device__ static Chunk At(const std::byte* row, int index) {
    return reinterpret_cast<const Chunk*>(row)[index];
  }
  __device__ float operator[](int i) const { return static_cast<float>(values[i]); }
};

// Two 16-bit elements in a register.
template <typename T>
__device__ uint32_t Pack(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return *reinterpret_cast<const uint32_t*>(&pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return *reinterpret_cast<const uint32_t*>(&pair);
  }
}

// For an index that is known once loops are unrolled.
__device__ inline uint32_t Word(uint4 words, int i) {
  const uint32_t array[] = {words.x, words.y, words.z, words.w};
  return array[i];
}

__device__ inline int Lane() { return static_cast<int>(threadIdx.x % 32); }
__device__ inline int Warp() { return static_cast<int>(threadIdx.x / 32); }

// Over the lanes whose numbers differ only in the bits from kFirst up to, not including, kEnd.
template <int kFirst = 1, int kEnd = 32, typename T>
__device__ T LaneSum(T value) {
  for (int bit = kFirst; bit < kEnd; bit *= 2) value += __shfl_xor_sync(kWholeWarp, value, bit);
  return value;
}

template <int kFirst = 1, int kEnd = 32>
__device__ float LaneMax(float value) {
  for (int bit = kFirst; bit < kEnd; bit *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, bit));
  }
  return value;
}

// log Σ exp(x), without overflow.
struct LogSum {
  float largest = -FLT_MAX;
  float sum = 0;

  __device__ LogSum operator+(LogSum other) const {
    const float top = fmaxf(largest, other.largest);
    return {top, sum * __expf(largest - top) + other.sum * __expf(other.largest - top)};
  }
  __device__ void Add(float x) { *this = *this + LogSum{x, 1}; }
  __device__ float value() const { return largest + logf(sum); }

  __device__ LogSum OverWarp() const {
    const float top = LaneMax(largest);
    return {top, LaneSum(sum * __expf(largest - top))};
  }
};

__device__ inline float SoftCap(float logit, float cap) {
  return cap > 0 ? cap * tanhf(logit / cap) : logit;
}

// Launches a kernel with more than the 48 KiB of shared memory that it may use without asking.
template <typename... Args>
void LaunchWithShared(void (*kernel)(Args...), dim3 grid, int threads, int shared_bytes,
                      cudaStream_t stream, std::type_identity_t<Args>... args) {
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  kernel<<<grid, threads, shared_bytes, stream>>>(args...);
}

}  // namespace winnow::cuda
