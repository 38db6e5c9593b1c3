// The floating-point dtypes as C++ types, for code that handles one element at a time.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "winnow/dtype.h"

namespace winnow::cpu {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

class BFloat16 {
 public:
  // Rounds to nearest, ties to even.
  explicit BFloat16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    bits_ = std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits_} << 16); }

 private:
  uint16_t bits_;
};

// The type in which arithmetic on a T is done.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `body.operator()<T>()` with the C++ type of `dtype`.
template <typename Body>
void ForFloatType(DType dtype, const Body& body) {
  if (dtype == DType::kFloat16) return body.template operator()<_Float16>();
  if (dtype == DType::kBFloat16) return body.template operator()<BFloat16>();
  if (dtype == DType::kFloat32) return body.template operator()<float>();
  return body.template operator()<double>();
}

inline void Narrow(const float* from, int count, DType dtype, void* to) {
  ForFloatType(dtype, [&]<typename T>() {
    for (int i = 0; i < count; ++i) static_cast<T*>(to)[i] = static_cast<T>(from[i]);
  });
}

}  // namespace winnow::cpu
