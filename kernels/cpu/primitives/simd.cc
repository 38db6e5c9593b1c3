#include "kernels/cpu/primitives/simd.h"

#include <algorithm>
#include <cmath>

// Highway compiles the rest of this file once per instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/primitives/simd.cc"
// clang-format off
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "hwy/contrib/math/math-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace winnow::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, kLanes> kFloats;
constexpr int kWidth = hn::MaxLanes(kFloats);
using Vector = hn::Vec<decltype(kFloats)>;

HWY_INLINE Vector At(const float* values) { return hn::LoadU(kFloats, values); }
HWY_INLINE void Put(Vector vector, float* values) { hn::StoreU(vector, kFloats, values); }
HWY_INLINE float Total(Vector vector) { return hn::GetLane(hn::SumOfLanes(kFloats, vector)); }

// For x <= 0. Exactly zero far below it, and NaN for NaN.
HWY_INLINE Vector Decay(Vector x) {
  const auto vanishes = hn::Lt(x, hn::Set(kFloats, -87.0F));
  return hn::IfThenElse(hn::Eq(x, x), hn::IfThenZeroElse(vanishes, hn::Exp(kFloats, x)), x);
}

template <typename T>
void WidenFrom(const std::byte* from, int count, float* to) {
  const hn::Rebind<T, decltype(kFloats)> narrow;
  for (int i = 0; i < count; i += kWidth) {
    Put(hn::PromoteTo(kFloats, hn::LoadU(narrow, reinterpret_cast<const T*>(from) + i)), to + i);
  }
}

void Widen(const std::byte* from, int count, DType dtype, float* to) {
  if (dtype == DType::kFloat32) {
    std::copy_n(reinterpret_cast<const float*>(from), count, to);
  } else if (dtype == DType::kBFloat16) {
    WidenFrom<hwy::bfloat16_t>(from, count, to);
  } else {
    WidenFrom<hwy::float16_t>(from, count, to);
  }
}

float Dot(const float* a, const float* b, int count) {
  // Two sums halve the wait for each multiply-add.
  Vector even = hn::Zero(kFloats);
  Vector odd = hn::Zero(kFloats);
  int i = 0;
  for (; i + kWidth < count; i += 2 * kWidth) {
    even = hn::MulAdd(At(a + i), At(b + i), even);
    odd = hn::MulAdd(At(a + i + kWidth), At(b + i + kWidth), odd);
  }
  return Total((i < count ? hn::MulAdd(At(a + i), At(b + i), even) : even) + odd);
}

float UpperBound(const float* q, const float* low, const float* high, int count) {
  Vector sum = hn::Zero(kFloats);
  for (int i = 0; i < count; i += kWidth) {
    sum += hn::Max(At(q + i) * At(low + i), At(q + i) * At(high + i));
  }
  return Total(sum);
}

Mass MassOf(const float* values, int count) {
  const int whole = count / kWidth * kWidth;
  Vector top = hn::Set(kFloats, -FLT_MAX);
  for (int i = 0; i < whole; i += kWidth) top = hn::Max(top, At(values + i));
  float largest = hn::GetLane(hn::MaxOfLanes(kFloats, top));
  for (int i = whole; i < count; ++i) largest = std::max(largest, values[i]);

  Vector sums = hn::Zero(kFloats);
  for (int i = 0; i < whole; i += kWidth) sums += Decay(At(values + i) - hn::Set(kFloats, largest));
  float sum = Total(sums);
  for (int i = whole; i < count; ++i) sum += std::exp(values[i] - largest);
  return {largest, sum};
}

template <typename Half>
HWY_INLINE void Butterflies(float* x, int width, Half half) {
  for (float* low = x; low < x + width; low += 2 * half) {
    for (int i = 0; i < half; ++i) {
      const float a = low[i];
      const float b = low[i + half];
      low[i] = a + b;
      low[i + half] = a - b;
    }
  }
}

void Rotate(float* x, int dim) {
  const Rotation rotation{dim};
  const int width = rotation.width();
  const float norm = 1 / std::sqrt(static_cast<float>(width));
  for (int pass = 0; pass < Rotation::kPasses; ++pass) {
    float* part = x + rotation.first_channel(pass);
    for (int i = 0; i < width; ++i) part[i] *= Rotation::Flips(pass, i) ? -norm : norm;
    // The compiler vectorizes the short butterflies only if it knows their length.
    Butterflies(part, width, std::integral_constant<ptrdiff_t, 1>());
    Butterflies(part, width, std::integral_constant<ptrdiff_t, 2>());
    Butterflies(part, width, std::integral_constant<ptrdiff_t, 4>());
    for (ptrdiff_t half = 8; half < width; half *= 2) Butterflies(part, width, half);
  }
}

template <bool kSkipZeros>
HWY_INLINE void MultiplyAddRows(const Matrix& a, int row, int lane, const Lanes* b, Lanes* sums) {
  constexpr int kRows = 8;  // Enough independent sums to hide the latency of a multiply-add.
  Vector sum[kRows];
  for (Vector& vector : sum) vector = hn::Zero(kFloats);
  const float* column = a.data + row * a.row_stride;
  for (int i = 0; i < a.depth; ++i, column += a.depth_stride) {
    const Vector factor = At(&b[i][lane]);
    for (int r = 0; r < kRows; ++r) {
      Vector element = hn::Set(kFloats, column[r * a.row_stride]);
      if (kSkipZeros) element = hn::IfThenZeroElse(hn::Eq(factor, hn::Zero(kFloats)), element);
      sum[r] = hn::MulAdd(element, factor, sum[r]);
    }
  }
  for (int r = 0; r < kRows; ++r) Put(At(&sums[row + r][lane]) + sum[r], &sums[row + r][lane]);
}

void MultiplyAdd(const Matrix& a, const Lanes* b, bool skip_zeros, Lanes* sums) {
  for (int row = 0; row < a.rows; row += 8) {
    for (int lane = 0; lane < kLanes; lane += kWidth) {
      skip_zeros ? MultiplyAddRows<true>(a, row, lane, b, sums)
                 : MultiplyAddRows<false>(a, row, lane, b, sums);
    }
  }
}

void UpdateSoftmax(Lanes* logits, int keys, Softmax& softmax, Lanes* output, int value_dim) {
  for (int lane = 0; lane < kLanes; lane += kWidth) {
    const Vector previous = At(&softmax.largest[lane]);
    Vector largest = previous;
    for (int key = 0; key < keys; ++key) largest = hn::Max(largest, At(&logits[key][lane]));
    Put(largest, &softmax.largest[lane]);

    Vector sum = hn::Zero(kFloats);
    for (int key = 0; key < keys; ++key) {
      const Vector weight = Decay(At(&logits[key][lane]) - largest);
      Put(weight, &logits[key][lane]);
      sum += weight;
    }
    const Vector decay = Decay(previous - largest);
    Put(hn::MulAdd(At(&softmax.sum[lane]), decay, sum), &softmax.sum[lane]);
    if (hn::AllTrue(kFloats, hn::Eq(previous, largest))) continue;
    for (int i = 0; i < value_dim; ++i) Put(At(&output[i][lane]) * decay, &output[i][lane]);
  }
}

}  // namespace
}  // namespace winnow::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace winnow::cpu {

HWY_EXPORT(Widen);
HWY_EXPORT(Dot);
HWY_EXPORT(UpperBound);
HWY_EXPORT(MassOf);
HWY_EXPORT(Rotate);
HWY_EXPORT(MultiplyAdd);
HWY_EXPORT(UpdateSoftmax);

void Widen(const std::byte* from, int count, DType dtype, float* to) {
  HWY_DYNAMIC_DISPATCH(Widen)(from, count, dtype, to);
}
float Dot(const float* a, const float* b, int count) {
  return HWY_DYNAMIC_DISPATCH(Dot)(a, b, count);
}
float UpperBound(const float* q, const float* low, const float* high, int count) {
  return HWY_DYNAMIC_DISPATCH(UpperBound)(q, low, high, count);
}
Mass MassOf(const float* logits, int count) { return HWY_DYNAMIC_DISPATCH(MassOf)(logits, count); }
void Rotate(float* x, int dim) { HWY_DYNAMIC_DISPATCH(Rotate)(x, dim); }
void MultiplyAdd(const Matrix& a, const Lanes* b, bool skip_zeros, Lanes* sums) {
  HWY_DYNAMIC_DISPATCH(MultiplyAdd)(a, b, skip_zeros, sums);
}
void UpdateSoftmax(Lanes* logits, int keys, Softmax& softmax, Lanes* output, int value_dim) {
  HWY_DYNAMIC_DISPATCH(UpdateSoftmax)(logits, keys, softmax, output, value_dim);
}

}  // namespace winnow::cpu
#endif
