#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "absl/strings/string_view.h"
#include "winnow/tensor.h"
#include "winnow/tensor_bytes.h"

namespace winnow {

// A view of a request's tensor, as the caller gave it: check.h has what makes it safe to use. One
// that is missing has dtype 0.
struct InputTensor {
  int rank() const { return static_cast<int>(shape.size()); }

  int dtype = 0;  // A DType's number.
  std::span<const int64_t> shape;
  // Its elements are in one of these three.
  absl::string_view data;
  std::optional<uint64_t> offset;  // In the call's region.
  absl::string_view handle;        // Of a stored tensor.
};

inline InputTensor AsInput(const Tensor& tensor) {
  return {static_cast<int>(tensor.dtype), tensor.shape, tensor.bytes};
}

inline DType DTypeOf(const InputTensor& tensor) { return static_cast<DType>(tensor.dtype); }
inline Shape ShapeOf(const InputTensor& tensor) {
  return {tensor.shape.begin(), tensor.shape.end()};
}
inline absl::StatusOr<int64_t> BytesOf(const InputTensor& tensor, absl::string_view field) {
  return TensorBytes(tensor.dtype, tensor.shape, field);
}

}  // namespace winnow
