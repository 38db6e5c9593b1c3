#pragma once

#include <nanobind/ndarray.h>

#include <optional>

#include "winnow/dtype.h"

namespace winnow::python {

// NumPy has no bfloat16 of its own, so uint16 may stand for it.
inline std::optional<DType> DTypeOf(nanobind::dlpack::dtype given) {
  using Code = nanobind::dlpack::dtype_code;
  const auto is = [&](Code code, int bits) {
    return static_cast<Code>(given.code) == code && given.bits == bits && given.lanes == 1;
  };
  if (is(Code::Bfloat, 16) || is(Code::UInt, 16)) return DType::kBFloat16;
  if (is(Code::Float, 16)) return DType::kFloat16;
  if (is(Code::Float, 32)) return DType::kFloat32;
  if (is(Code::Float, 64)) return DType::kFloat64;
  if (is(Code::Int, 32)) return DType::kInt32;
  if (is(Code::Int, 64)) return DType::kInt64;
  if (is(Code::UInt, 8)) return DType::kUInt8;
  return std::nullopt;
}

}  // namespace winnow::python
