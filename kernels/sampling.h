// The arithmetic of sampled selection that the back ends share. See docs/selection.md.
#pragma once

#include <cfloat>
#include <cmath>
#include <numbers>

#include "kernels/sketch.h"
#include "kernels/stripes.h"

namespace winnow {

// No share counts for less, so that no priority is zero.
inline constexpr float kLeastShare = 0x1p-100F;

// The lots of one KV head of one layer: a number in (0, 1) for each position.
class Lots {
 public:
  static constexpr float kLeast = 0x1p-24F;

  constexpr Lots(uint32_t layer, uint32_t kv_head) : seed_(Scramble(Scramble(layer) + kv_head)) {}

  constexpr float operator[](int position) const {
    return static_cast<float>(static_cast<int>(Scramble(seed_ + position) >> 8 | 1)) * kLeast;
  }

 private:
  uint32_t seed_;
};

// Orders a stripe's keys by priority, and on a tie puts the earlier key higher. It is above 0.
struct KeyRank {
  static constexpr uint64_t Of(float priority, int position) {
    return uint64_t{__builtin_bit_cast(uint32_t, priority)} << 32 |
           ~static_cast<uint32_t>(position);
  }
  static constexpr float Priority(uint64_t rank) {
    return __builtin_bit_cast(float, static_cast<uint32_t>(rank >> 32));
  }
  static constexpr int Position(uint64_t rank) { return static_cast<int>(~rank); }
};

// log Z, a head's whole mass as one stripe estimates it, from the log mass of the fixed keys and
// the stripe's survey, whose mass is exp(largest) * sum.
//
// Each surveyed key stands for many, but for the heaviest. That one may be the only key that
// matters, and would otherwise have but a small share of its own mass.
WINNOW_ANYWHERE inline float LogTotal(float fixed, float largest, float sum, int stripes) {
  const float stands_for = Stripes::kSurveyStep * static_cast<float>(stripes);
  const float top = std::max(fixed, largest);
  return top + std::log(std::exp(fixed - top) +
                        std::exp(largest - top) * (1 + std::max(sum - 1, 0.0F) * stands_for));
}

// What a stripe's draw leaves for one query head.
struct HeadBar {
  float logit;    // log(Z τ): at this logit, the head's share alone would equal the stripe's bar.
  float noise;    // The variance of its estimated logits, for a key of magnitude 1.
  float skipped;  // If wanted, the log of the mass that the weights add to the drawn keys' own.
};

// The chance that a key is drawn, if its true share is exp(lead) times the bar, and the log of its
// estimated share has normal noise of deviation sigma.
WINNOW_ANYWHERE inline float ChanceOfDraw(float lead, float sigma) {
  const auto tail = [](float x) { return std::erfc(x / std::numbers::sqrt2_v<float>) / 2; };
  const float t = lead / std::max(sigma, 1e-6F);
  const float x = t + sigma;
  // Far out the tail vanishes as its factor overflows, so there it comes from its series.
  const float y = 1 / (x * x);
  const float below_bar =
      x < 10 ? std::exp(lead + sigma * sigma / 2) * tail(x)
             : std::exp(-t * t / 2) * (1 - y + 3 * y * y) / x *
                   (std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>);
  return std::clamp(tail(-t) + below_bar, float{Lots::kLeast}, 1.0F);
}

// A drawn key's true share over its stripe's bar, exp(largest) * sum, as a sum over query heads.
struct TrueShare {
  float largest = -FLT_MAX;
  float sum = 0;
  float noise = 0;  // The heads', each times its part of `sum`.

  static constexpr TrueShare Of(float logit, const HeadBar& bar) {
    return {logit - bar.logit, 1, bar.noise};
  }
  WINNOW_ANYWHERE TrueShare operator+(const TrueShare& other) const {
    const float top = std::max(largest, other.largest);
    const float a = std::exp(largest - top);
    const float b = std::exp(other.largest - top);
    return {top, a * sum + b * other.sum, a * noise + b * other.noise};
  }

  // How many keys like itself the key stands for.
  WINNOW_ANYWHERE float Weight(float magnitude) const {
    return 1 / ChanceOfDraw(largest + std::log(sum), magnitude * std::sqrt(noise / sum));
  }
};

}  // namespace winnow
