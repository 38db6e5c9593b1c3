// Element types, and the small sums that most kernels need.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cfloat>
#include <limits>
#include <numbers>
#include <type_traits>

#include "kernels/cuda/primitives/ptx.cuh"
#include "kernels/geometry.h"

namespace winnow::cuda {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = std::numbers::log2e_v<float>;
inline constexpr float kLn2 = std::numbers::ln2_v<float>;

// The type in which arithmetic on a T is done.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// These call `body(T{})` with the element type of a dtype, and each takes more than the last.
template <typename Body>
void ForHalfType(DType dtype, const Body& body) {
  dtype == DType::kFloat16 ? body(__half{}) : body(__nv_bfloat16{});
}

template <typename Body>
void ForCacheType(DType dtype, const Body& body) {
  dtype == DType::kFloat32 ? body(float{}) : ForHalfType(dtype, body);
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
  __device__ bool finite() const {
    float zero = 0;
    for (int i = 0; i < kSize; ++i) zero += 0 * (*this)[i];
    return zero == 0;
  }
};

// An array in shared memory, where no constructor may run.
template <typename T, int kCount>
struct SharedArray {
  alignas(T) std::byte bytes[kCount * sizeof(T)];

  __device__ T* data() { return reinterpret_cast<T*>(bytes); }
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

__device__ inline int Thread() { return static_cast<int>(threadIdx.x); }
__device__ inline int Threads() { return static_cast<int>(blockDim.x); }
__device__ inline int Lane() { return static_cast<int>(threadIdx.x % 32); }
__device__ inline int Warp() { return static_cast<int>(threadIdx.x / 32); }
// The same by a whole warp, after which the compiler knows that all its lanes agree.
__device__ inline int UniformWarp() { return __shfl_sync(kWholeWarp, Warp(), 0); }

// Over the lanes whose numbers differ only in the bits from kFirst up to, not including, kEnd.
template <int kFirst = 1, int kEnd = 32, typename T>
__device__ T LaneSum(T value) {
  for (int bit = kFirst; bit < kEnd; bit *= 2) value += __shfl_xor_sync(kWholeWarp, value, bit);
  return value;
}

template <int kFirst = 1, int kEnd = 32, typename T>
__device__ T LaneMax(T value) {
  for (int bit = kFirst; bit < kEnd; bit *= 2) {
    value = fmax(value, __shfl_xor_sync(kWholeWarp, value, bit));
  }
  return value;
}

// That of this lane, among `width` neighbouring ones.
template <typename T>
__device__ T* FromLane(T* pointer, int lane, int width = 32) {
  return __builtin_bit_cast(
      T*, __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(pointer), lane, width));
}

// The last of `count` indices for which `holds`, or 0. It must hold for all before that one too. A
// warp searches together, 32 ways at a time.
template <typename Predicate>
__device__ int FindLast(int count, const Predicate& holds) {
  Range among = {0, count};
  while (among.size() > 1) {
    const int stride = CeilDiv(among.size(), 32);
    const int probe = among.begin + Lane() * stride;
    const unsigned passed = __ballot_sync(kWholeWarp, probe < among.end && holds(probe));
    among.begin += (__popc(passed | 1) - 1) * stride;
    among.end = min(among.end, among.begin + stride);
  }
  return among.begin;
}

// Unlike __expf and __logf, these spend nothing on subnormal numbers. Their products are never
// fused with their neighbours, so they round the same wherever they are inlined.
__device__ inline float Exp(float x) { return Exp2(__fmul_rn(x, kLog2E)); }
__device__ inline float Log(float x) { return __fmul_rn(Log2(x), kLn2); }

// log Σ exp(x), without overflow.
struct LogSum {
  float largest = -FLT_MAX;
  float sum = 0;

  __device__ static LogSum Of(float x) {
    return {fmaxf(x, -FLT_MAX), x > -kInfinity ? 1.0F : 0.0F};
  }

  __device__ LogSum operator+(LogSum other) const {
    const float top = fmaxf(largest, other.largest);
    return {top, sum * Exp(largest - top) + other.sum * Exp(other.largest - top)};
  }
  __device__ void Add(float x) { *this = *this + LogSum{x, 1}; }
  __device__ float value() const { return largest + Log(sum); }

  template <int kFirst = 1, int kEnd = 32>
  __device__ LogSum OverLanes() const {
    const float top = LaneMax<kFirst, kEnd>(largest);
    return {top, LaneSum<kFirst, kEnd>(sum * Exp(largest - top))};
  }
};

__device__ inline float SoftCap(float logit, float cap) {
  return cap > 0 ? __fmul_rn(cap, tanhf(__fdividef(logit, cap))) : logit;
}

}  // namespace winnow::cuda
