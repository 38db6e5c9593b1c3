// The arithmetic of sampled selection that the back ends share. See docs/selection.md.
#pragma once

#include <array>
#include <cfloat>
#include <cmath>

#include "kernels/selection/sketch.h"
#include "kernels/selection/stripes.h"

namespace winnow {

// No share counts for less, so that no priority is zero.
inline constexpr float kLeastShare = 0x1p-100F;

// On a GPU each of these is an instruction or two, and good to about six digits.
namespace quick {
#ifdef __CUDA_ARCH__
__device__ inline float Exp(float x) { return __expf(x); }
__device__ inline float Log(float x) { return __logf(x); }
__device__ inline float Divide(float x, float y) { return __fdividef(x, y); }
__device__ inline float Sqrt(float x) { return x * rsqrtf(fmaxf(x, FLT_MIN)); }
#else
WINNOW_ANYWHERE inline float Exp(float x) { return std::exp(x); }
WINNOW_ANYWHERE inline float Log(float x) { return std::log(x); }
WINNOW_ANYWHERE inline float Divide(float x, float y) { return x / y; }
WINNOW_ANYWHERE inline float Sqrt(float x) { return std::sqrt(x); }
#endif
}  // namespace quick

// The lots of one KV head of one layer: a number in (0, 1] for each position.
class Lots {
 public:
  static constexpr float kLeast = 0x1p-24F;

  constexpr Lots(uint32_t layer, uint32_t kv_head) : seed_(Scramble(Scramble(layer) + kv_head)) {}

  // From a multiple of four on. They share one hash, which each multiplies by an odd number.
  constexpr std::array<float, 4> FourFrom(int position) const {
    const uint32_t hash = Scramble(seed_ + position);
    const auto lot = [&](uint32_t factor) {
      return static_cast<float>(static_cast<int>(hash * factor >> 8)) * kLeast + kLeast;
    };
    return {lot(1), lot(0x9E3779B1), lot(0x85EBCA77), lot(0xC2B2AE3D)};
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

// The bins of a histogram of priorities. Each is an eighth of an octave, from an octave below the
// least priority on.
struct PriorityBins {
  static constexpr int kCount = 1024;
  static constexpr int kShift = 20;
  static constexpr int kFirst = fp8::Bits(kLeastShare / 2) >> kShift;

  static constexpr int Of(float priority) {
    return std::min(static_cast<int>(fp8::Bits(priority) >> kShift) - kFirst, kCount - 1);
  }
  static constexpr float Floor(int bin) { return fp8::FromBits((bin + kFirst) << kShift); }
};

// log Z, a head's whole mass as one stripe estimates it, from the log mass of the fixed keys and
// the stripe's survey, whose mass is exp(largest) * sum.
//
// Each surveyed key stands for many, but for the heaviest. That one may be the only key that
// matters, and would otherwise have but a small share of its own mass.
WINNOW_ANYWHERE inline float LogTotal(float fixed, float largest, float sum, int stripes) {
  const float stands_for = Stripes::kSurveyStep * static_cast<float>(stripes);
  const float top = std::max(fixed, largest);
  return top + quick::Log(quick::Exp(fixed - top) +
                          quick::Exp(largest - top) * (1 + std::max(sum - 1, 0.0F) * stands_for));
}

// What a stripe's draw leaves for one query head.
struct HeadBar {
  float logit;    // log(Z τ): at this logit, the head's share alone would equal the stripe's bar.
  float noise;    // The variance of its estimated logits, for a key of magnitude 1.
  float skipped;  // If wanted, the log of the mass that the weights add to the drawn keys' own.
};

// Φ(-x) exp(x² / 2) for x ≥ 0, where Φ is the normal distribution. The polynomial is a
// least-squares fit, with a relative error below 3e-5.
WINNOW_ANYWHERE inline float ScaledTail(float x) {
  const float u = quick::Divide(1, 1 + 0.33F * x);
  float sum = 0;
  for (const float c :
       {-0.06164815F, 0.10945428F, 0.06891289F, 0.12009686F, 0.1315196F, 0.13165181F}) {
    sum = sum * u + c;
  }
  return sum * u;
}

// The chance that a key is drawn, if its true share is exp(lead) times the bar, and the log of its
// estimated share has normal noise of deviation sigma. With t = lead / sigma, that is
// Φ(t) + exp(lead + sigma² / 2) Φ(-t - sigma), in which both tails have the same factor.
WINNOW_ANYWHERE inline float ChanceOfDraw(float lead, float sigma) {
  const float t = quick::Divide(lead, std::max(sigma, 1e-6F));
  const float factor = quick::Exp(-t * t / 2);
  const float first = factor * ScaledTail(std::abs(t));
  const float second = factor * ScaledTail(std::abs(t + sigma));
  const float above_bar = t < 0 ? first : 1 - first;
  const float below_bar = t + sigma < 0 ? quick::Exp(lead + sigma * sigma / 2) - second : second;
  return std::clamp(above_bar + below_bar, float{Lots::kLeast}, 1.0F);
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
    const float decay = quick::Exp(-std::abs(largest - other.largest));
    const float a = largest < other.largest ? decay : 1;
    const float b = largest < other.largest ? 1 : decay;
    return {std::max(largest, other.largest), a * sum + b * other.sum, a * noise + b * other.noise};
  }

  // How many keys like itself the key stands for.
  WINNOW_ANYWHERE float Weight(float magnitude) const {
    const float sigma = magnitude * quick::Sqrt(quick::Divide(noise, sum));
    return quick::Divide(1, ChanceOfDraw(largest + quick::Log(sum), sigma));
  }
};

}  // namespace winnow
