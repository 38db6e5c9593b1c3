// The inner loops of the CPU back end, compiled for several instruction sets and chosen at run
// time.
#pragma once

#include <array>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/selection/sketch.h"

namespace winnow::cpu {

// Attention keeps this many columns (query heads) side by side, so that its loops are vectorized
// across columns and need no reductions across lanes.
inline constexpr int kLanes = 8;
using Lanes = std::array<float, kLanes>;

// Counts are multiples of 8 throughout, except in MassOf.
void Widen(const std::byte* from, int count, DType dtype, float* to);
float Dot(const float* a, const float* b, int count);
// Σ max(q * low, q * high)
float UpperBound(const float* q, const float* low, const float* high, int count);
// x = R x
void Rotate(float* x, int dim);

// A sum of exponentials, as exp(largest) * sum.
struct Mass {
  float largest = -FLT_MAX;
  float sum = 0;

  Mass operator+(Mass other) const {
    const float top = std::max(largest, other.largest);
    return {top, sum * std::exp(largest - top) + other.sum * std::exp(other.largest - top)};
  }
  // -inf for an empty sum.
  float log() const { return largest + std::log(sum); }
};

Mass MassOf(const float* logits, int count);

struct Matrix {
  const float* data;
  int rows;  // A multiple of 8.
  int depth;
  ptrdiff_t row_stride;
  ptrdiff_t depth_stride;
};

// sums[r] += Σ a[r][i] * b[i]. With `skip_zeros`, a zero in b cancels even a NaN in a.
void MultiplyAdd(const Matrix& a, const Lanes* b, bool skip_zeros, Lanes* sums);

// A softmax in progress: the largest logit so far, and the sum of exp(logit - largest).
struct Softmax {
  Lanes largest;
  Lanes sum;
};

// Turns logits into weights, and rescales what was accumulated under the previous largest logit.
void UpdateSoftmax(Lanes* logits, int keys, Softmax& softmax, Lanes* output, int value_dim);

}  // namespace winnow::cpu
