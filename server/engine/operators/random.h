// Random numbers that depend on the seed alone, whatever the standard library.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

namespace winnow::ops {

// SplitMix64 (Steele, Lea and Flood, 2014).
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t Bits() {
    uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
  }

  // Above 0 and at most 1.
  double Uniform() { return static_cast<double>((Bits() >> 11) + 1) * 0x1p-53; }

  // By the Box-Muller transform.
  double Normal() {
    const double radius = std::sqrt(-2 * std::log(Uniform()));
    return radius * std::cos(2 * std::numbers::pi * Uniform());
  }

 private:
  uint64_t state_;
};

}  // namespace winnow::ops
