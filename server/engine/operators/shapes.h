// The shapes of operators' tensors.
#pragma once

#include <functional>
#include <limits>
#include <numeric>

#include "server/engine/requests/check.h"

namespace winnow::ops {

// Kernels count rows, keys and entries in an int, with some room to step past the end.
inline constexpr int64_t kMaxCount = std::numeric_limits<int>::max() - (1 << 16);
inline constexpr int64_t kMaxDim = 1 << 24;

// Of a tensor that has been checked, so that it cannot overflow.
inline int64_t Product(const Shape& shape) {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

inline Shape With(Shape shape, std::initializer_list<int64_t> more) {
  shape.insert(shape.end(), more);
  return shape;
}

inline Shape WithoutLast(const Shape& shape, int count = 1) {
  return {shape.begin(), shape.end() - std::min<int64_t>(count, std::ssize(shape))};
}

// Any shape of the tensor's rank, if that is at least `rank`.
inline Shape AtLeast(int rank, const InputTensor& tensor) {
  Shape shape(std::max(rank, tensor.rank()), kAny);
  return shape;
}

// A batch of matrices of floats: [leading..., rows, dim].
struct Matrices {
  DType dtype;
  Shape leading;
  int64_t rows;
  int dim;

  static absl::StatusOr<Matrices> Of(const InputTensor& tensor, const std::string& field,
                                     absl::string_view meaning) {
    WINNOW_RETURN_IF_ERROR(CheckFloats(tensor, field));
    WINNOW_RETURN_IF_ERROR(CheckShape(tensor, field, AtLeast(2, tensor), meaning));
    const Shape shape = ShapeOf(tensor);
    WINNOW_RETURN_IF_ERROR(CheckRange("the last dimension of " + field, shape.back(), 0, kMaxDim));
    return Matrices{DTypeOf(tensor), WithoutLast(shape, 2), shape.end()[-2],
                    static_cast<int>(shape.back())};
  }

  Shape shape() const { return With(leading, {rows, dim}); }
};

}  // namespace winnow::ops
