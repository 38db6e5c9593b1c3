// Checks the caller's arrays, and describes them as the kernels want.
#pragma once

#include "kernels/descriptor.h"
#include "winnow/invalid.h"
#include "winnow/paged.h"

namespace winnow::paged {

// "cpu" or "cuda:N".
std::string DeviceName(int device);

// What an array must be.
struct Wanted {
  absl::string_view field;
  int device;
  DType dtype;
  absl::Span<const int64_t> shape;
  absl::string_view meaning;  // The dimensions' names.
};

// The strides in bytes of all dimensions but the last, which must be contiguous. They and the data
// must be multiples of `alignment`.
absl::StatusOr<Array::Sizes> RowStrides(const Array& array, const Wanted& wanted, int alignment);

absl::StatusOr<Rows> RowsOf(const Array& array, const Wanted& wanted);
absl::Status CheckRowMajor(const Array& array, const Wanted& wanted);

// The start of uint8 memory of at least this size, which is aligned to 16 bytes.
absl::StatusOr<Address> MemoryOf(const Array& array, absl::string_view field, int device,
                                 int64_t bytes);

}  // namespace winnow::paged
