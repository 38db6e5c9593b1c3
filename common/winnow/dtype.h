#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace winnow {

// The type of a tensor's elements, numbered as in proto/winnow/v1/tensor.proto.
enum class DType : uint8_t { kFloat16 = 1, kBFloat16, kFloat32, kFloat64, kInt32, kInt64, kUInt8 };

constexpr bool IsFloat(DType dtype) { return dtype <= DType::kFloat64; }

constexpr int SizeOf(DType dtype) {
  if (dtype == DType::kUInt8) return 1;
  if (dtype == DType::kFloat16 || dtype == DType::kBFloat16) return 2;
  return dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : 8;
}

constexpr const char* NameOf(DType dtype) {
  constexpr std::array kNames = {"float16", "bfloat16", "float32", "float64",
                                 "int32",   "int64",    "uint8"};
  return kNames[static_cast<size_t>(dtype) - 1];
}

}  // namespace winnow
