#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "winnow/dtype.h"

namespace winnow {

using Shape = std::vector<int64_t>;

// An array in host memory that someone else owns.
struct TensorView {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  Shape shape;
  Shape strides;  // In elements. Empty means row-major.
};

// A row-major array that owns its memory.
struct Tensor {
  DType dtype = DType::kFloat32;
  Shape shape;
  std::string bytes;

  TensorView view() const { return {.data = bytes.data(), .dtype = dtype, .shape = shape}; }

  template <typename T>
  std::span<const T> as() const {
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }
};

}  // namespace winnow
