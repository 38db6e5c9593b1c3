// The arithmetic of the sketch that the back ends must agree on. See docs/selection.md.
#pragma once

#include <cstdint>
#include <numbers>

#include "kernels/fp8.h"
#include "kernels/geometry.h"

namespace winnow {

// A key's channel, as any representation counts it. One that is not finite would spoil the scores
// of all other keys.
constexpr float Representable(float x) { return fp8::IsFinite(x) ? x : 0; }

// The largest code of a group's mean, of a key's magnitude and of a rotated query's channel.
inline constexpr int kMeanLimit = 127;
inline constexpr int kMagnitudeLimit = 255;
inline constexpr int kQueryLimit = 7;
// A query's codes are in two's complement, and each of their bits makes a plane.
inline constexpr int kQueryPlanes = 4;

inline constexpr int kMaxSignWords = CeilDiv(kMaxHeadDim, 32);

// An estimated logit has noise of variance kNoise * scale² |q|² c², for a key of magnitude c.
inline constexpr float kNoise = 1 - 2 * std::numbers::inv_pi_v<float>;

// MurmurHash3's finalizer, of x plus a constant that keeps 0 from staying 0.
constexpr uint32_t Scramble(uint32_t x) {
  x += 0x57494E4EU;
  x = (x ^ (x >> 16)) * 0x85EBCA6BU;
  x = (x ^ (x >> 13)) * 0xC2B2AE35U;
  return x ^ (x >> 16);
}

// The multiple of `step` nearest to `value`, or 0 if that is not a number within `limit`.
constexpr int Quantize(float value, float step, int limit) {
  const float code = value / step + (value < 0 ? -0.5F : 0.5F);
  const auto bound = static_cast<float>(limit + 1);
  return -bound < code && code < bound ? static_cast<int>(code) : 0;
}

// The orthogonal matrix R, as passes that each flip signs at random and then apply a normalized
// Hadamard transform. The first pass covers the first `width` channels and the second the last, so
// that any dimension works without padding.
struct Rotation {
  static constexpr int kPasses = 2;

  int dim;

  constexpr int width() const {
    int width = 8;
    while (2 * width <= dim) width *= 2;
    return width;
  }
  constexpr int first_channel(int pass) const { return pass == 0 ? 0 : dim - width(); }

  // Whether a pass flips its i-th channel.
  static constexpr bool Flips(int pass, int i) { return (Scramble(1024 * pass + i) & 1) != 0; }
};

}  // namespace winnow
