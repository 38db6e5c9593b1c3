// How the operators load and store numbers.
#pragma once

#include "kernels/cuda/primitives/numeric.cuh"
#include "kernels/operators/params.h"

namespace winnow::cuda {

// What one access holds: 16 bytes, or a single element where rows are not whole multiples of that.
// Elements stay packed until they are used.
template <typename T, bool kWhole = true>
struct Piece {
  static constexpr int kSize = kWhole ? 16 / sizeof(T) : 1;
  using Bits = std::conditional_t<kWhole, uint4, T>;
  using Sums = Wide<T>[kSize];

  Bits bits;

  __device__ static Piece At(const void* data) { return {*static_cast<const Bits*>(data)}; }

  __device__ Wide<T> operator[](int i) const {
    if constexpr (!kWhole) {
      return static_cast<Wide<T>>(bits);
    } else if constexpr (sizeof(T) == 8) {
      return __hiloint2double(Word(bits, 2 * i + 1), Word(bits, 2 * i));
    } else if constexpr (sizeof(T) == 4) {
      return __uint_as_float(Word(bits, i));
    } else if constexpr (std::is_same_v<T, __half>) {
      const uint32_t word = Word(bits, i / 2);
      const __half2 pair = *reinterpret_cast<const __half2*>(&word);
      return i % 2 == 0 ? __low2float(pair) : __high2float(pair);
    } else {
      return __uint_as_float(i % 2 == 0 ? Word(bits, i / 2) << 16 : Word(bits, i / 2) & 0xFFFF0000);
    }
  }

  __device__ static void Store(T* to, const Sums& values) {
    if constexpr (!kWhole) {
      *to = static_cast<T>(values[0]);
    } else if constexpr (sizeof(T) == 8) {
      *reinterpret_cast<double2*>(to) = {values[0], values[1]};
    } else if constexpr (sizeof(T) == 4) {
      *reinterpret_cast<float4*>(to) = {values[0], values[1], values[2], values[3]};
    } else {
      *reinterpret_cast<uint4*>(to) = {Pack<T>(values[0], values[1]), Pack<T>(values[2], values[3]),
                                       Pack<T>(values[4], values[5]),
                                       Pack<T>(values[6], values[7])};
    }
  }
};

// Calls `body.operator()<T, kWhole>()` for rows of `dim` elements.
template <typename Body>
void ForPieceType(DType dtype, int dim, const Body& body) {
  ForFloatType(dtype, [&]<typename T>(T) {
    dim * sizeof(T) % 16 == 0 ? body.template operator()<T, true>()
                              : body.template operator()<T, false>();
  });
}

template <typename Real>
__device__ Real Load(Values values, int64_t i) {
  switch (values.dtype) {
    case DType::kFloat16:
      return static_cast<float>(static_cast<const __half*>(values.data)[i]);
    case DType::kBFloat16:
      return static_cast<float>(static_cast<const __nv_bfloat16*>(values.data)[i]);
    case DType::kFloat32:
      return static_cast<const float*>(values.data)[i];
    default:
      return static_cast<const double*>(values.data)[i];
  }
}

template <typename Real>
__device__ void Store(Values values, int64_t i, Real value) {
  switch (values.dtype) {
    case DType::kFloat16:
      return void(static_cast<__half*>(values.data)[i] = static_cast<float>(value));
    case DType::kBFloat16:
      return void(static_cast<__nv_bfloat16*>(values.data)[i] = static_cast<float>(value));
    case DType::kFloat32:
      return void(static_cast<float*>(values.data)[i] = value);
    default:
      static_cast<double*>(values.data)[i] = value;
  }
}

__device__ inline double Exp(double x) { return exp(x); }

}  // namespace winnow::cuda
