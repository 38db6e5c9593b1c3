// The inner loops of the CPU back end, compiled for several instruction sets and chosen at run
// time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/sketch.h"

namespace winnow::cpu {

// Attention keeps this many columns (query heads) side by side, so that its loops are vectorized
// across columns and need no reductions across lanes.
inline constexpr int kLanes = 8;
using Lanes = std::array<float, kLanes>;

// Counts are multiples of 8 throughout, except in LogSumExp.
void Widen(const std::byte* from, int count, DType dtype, float* to);
float Dot(const float* a, const float* b, int count);
// Σ max(q * low, q * high)
float UpperBound(const float* q, const float* low, const float* high, int count);
// -inf for an empty sum.
float LogSumExp(const float* values, int count);
// x = R x
void Rotate(float* x, int dim);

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

// The bit planes of a rotated query's codes.
using QueryPlanes = std::array<std::array<uint64_t, CeilDiv(kMaxSignWords, 2)>, kQueryPlanes>;

// For each key of a group, the sum of the query's codes over the channels whose sign bit is set.
void SumCodes(const uint32_t* signs, SketchLayout layout, const QueryPlanes& planes, int* sums);

}  // namespace winnow::cpu
