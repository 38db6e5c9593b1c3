// Keys and values on their way into and out of pages.
#pragma once

#include <array>
#include <cstring>

#include "kernels/cpu/primitives/element.h"
#include "kernels/cpu/primitives/simd.h"
#include "kernels/fp8.h"
#include "kernels/page_pool.h"

namespace winnow::cpu {

using Channels = std::array<float, kMaxHeadDim>;

// For memory that is about to be read, where the hardware cannot foresee it.
inline void Prefetch(const std::byte* data, int bytes) {
  constexpr int kToSecondLevel = 2;
  for (int byte = 0; byte < bytes; byte += 64) __builtin_prefetch(data + byte, 0, kToSecondLevel);
}

inline void Widen(StoredRow row, DType dtype, float* to) {
  if (row.scale == nullptr) return Widen(row.data, row.dim, dtype, to);
  static constexpr auto kValues = [] {
    std::array<float, 256> values{};
    for (int code = 0; code < 256; ++code) values[code] = fp8::Decode(code);
    return values;
  }();
  const float scale = *row.scale;
  for (int c = 0; c < row.dim; ++c) to[c] = scale * kValues[std::to_integer<int>(row.data[c])];
}

inline void Stow(StoredRow row, DType dtype, Address from) {
  if (row.scale == nullptr) return void(std::memcpy(row.data, from, row.dim * SizeOf(dtype)));
  Channels x;
  Widen(from, row.dim, dtype, x.data());
  float largest = 0;
  for (int c = 0; c < row.dim; ++c) largest = std::max(largest, fp8::Magnitude(x[c]));
  const float scale = *row.scale = fp8::ScaleFor(largest);
  for (int c = 0; c < row.dim; ++c) row.data[c] = std::byte{fp8::Encode(x[c], scale, dtype)};
}

inline void Fetch(StoredRow row, DType dtype, Address to) {
  if (row.scale == nullptr) return void(std::memcpy(to, row.data, row.dim * SizeOf(dtype)));
  Channels x;
  Widen(row, dtype, x.data());
  Narrow(x.data(), row.dim, dtype, to);
}

}  // namespace winnow::cpu
