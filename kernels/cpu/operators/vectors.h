// Rows of any floating-point type, in its wide arithmetic.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "kernels/cpu/operators/values.h"

namespace winnow::cpu {

template <typename T>
const T* RowOf(const void* matrix, int64_t row, int64_t width) {
  return static_cast<const T*>(matrix) + row * width;
}

template <typename T>
Wide<T> InnerProduct(const T* a, const T* b, int count) {
  Wide<T> sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int c = 0; c < count; ++c) sum += static_cast<Wide<T>>(a[c]) * static_cast<Wide<T>>(b[c]);
  return sum;
}

// sums += weight * x
template <typename T>
void AddScaled(Wide<T> weight, const T* x, int count, Wide<T>* sums) {
#pragma omp simd
  for (int c = 0; c < count; ++c) sums[c] += weight * static_cast<Wide<T>>(x[c]);
}

template <typename T>
void StoreRow(std::span<const Wide<T>> sums, Wide<T> factor, void* matrix, int64_t first) {
  std::ranges::transform(sums, static_cast<T*>(matrix) + first,
                         [&](Wide<T> sum) { return static_cast<T>(factor * sum); });
}

}  // namespace winnow::cpu
