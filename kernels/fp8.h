// FP8 storage: each key and each value as e4m3 codes, with one scale.
//
// Scales are powers of two. So a stored number is exactly a number of the cache's dtype, and the
// only effect of storing it is a rounding to four significant bits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "winnow/dtype.h"

namespace winnow::fp8 {

inline constexpr uint8_t kNan = 0x7F;

constexpr uint32_t Bits(float x) { return __builtin_bit_cast(uint32_t, x); }
constexpr float FromBits(uint32_t bits) { return __builtin_bit_cast(float, bits); }
constexpr bool IsFinite(float x) { return (Bits(x) >> 23 & 0xFF) != 0xFF; }

// What an element contributes to its row's scale.
constexpr float Magnitude(float x) { return IsFinite(x) ? FromBits(Bits(x) & 0x7FFFFFFF) : 0; }

// Brings the row's largest magnitude to between 128 and 256.
constexpr float ScaleFor(float largest) {
  return FromBits((std::max(Bits(largest) >> 23, 8U) - 7) << 23);
}

// Rounds to nearest, ties to even, but never up past the dtype's range. e4m3 has no infinity.
constexpr uint8_t Encode(float x, float scale, DType dtype) {
  if (!IsFinite(x)) return kNan;
  const float limit = dtype == DType::kFloat16 ? 0x1.Ep15F : 0x1.Ep127F;
  const float scaled = std::min(Magnitude(x), limit) / scale;
  // Below 2⁻⁶ the codes count steps of 2⁻⁹, which is also the last place of a sum with 2¹⁴.
  const uint32_t bits = Bits(scaled);
  const uint32_t code = scaled < 0x1p-6F ? Bits(scaled + 0x1p14F) - Bits(0x1p14F)
                                         : ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
  return static_cast<uint8_t>(code | (Bits(x) >> 31 << 7));
}

constexpr float Decode(uint8_t code) {
  const uint32_t rest = code & 0x7FU;
  if (rest == kNan) return std::numeric_limits<float>::quiet_NaN();
  const float magnitude =
      rest < 8 ? static_cast<float>(rest) * 0x1p-9F : FromBits((rest + (120 << 3)) << 20);
  return code == rest ? magnitude : -magnitude;
}

}  // namespace winnow::fp8
