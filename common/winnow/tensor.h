#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "winnow/dtype.h"

namespace winnow {

using Shape = std::vector<int64_t>;

// Names something that a server stores for operators. Its lease is renewed while a copy of this
// exists, and then the client that made it releases it.
using Handle = std::shared_ptr<const std::string>;

// An array in host memory that someone else owns.
struct TensorView {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  Shape shape;
  Shape strides;  // In elements. Empty means row-major.
  Handle handle;  // In place of data, for operators. Any shape of as many elements will do.
};

// A row-major array that owns its memory.
struct Tensor {
  DType dtype = DType::kFloat32;
  Shape shape;
  std::string bytes;
  Handle handle;  // In place of bytes, if it is on a server.

  TensorView view() const {
    return {.data = bytes.data(), .dtype = dtype, .shape = shape, .handle = handle};
  }

  template <typename T>
  std::span<const T> as() const {
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }
};

}  // namespace winnow
