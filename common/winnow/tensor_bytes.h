#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "winnow/dtype.h"

namespace winnow {

inline constexpr int kLastDType = static_cast<int>(DType::kUInt8);
inline constexpr int kMaxRank = 8;

// The size that a dtype's number and a shape call for, or why they are no tensor's. `field` names
// the tensor in errors.
inline absl::StatusOr<int64_t> TensorBytes(int dtype, std::span<const int64_t> shape,
                                           absl::string_view field) {
  constexpr int64_t kMostBytes = int64_t{1} << 48;
  if (dtype < 1 || dtype > kLastDType) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is missing or has no known dtype: it is %d, and must be 1 to %d", field,
                        dtype, kLastDType));
  }
  if (shape.size() > kMaxRank) {
    return absl::InvalidArgumentError(absl::StrFormat("%s has %d dimensions, and the limit is %d",
                                                      field, shape.size(), kMaxRank));
  }
  // Empty dimensions count as 1 here, so that every product of some of the dimensions is safe too.
  int64_t bytes = SizeOf(static_cast<DType>(dtype));
  for (const int64_t size : shape) {
    if (size < 0 || size > kMostBytes / bytes) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s has shape [%s], whose dimensions must be at least 0 and span at most %d bytes", field,
          absl::StrJoin(shape, ", "), kMostBytes));
    }
    bytes *= std::max<int64_t>(size, 1);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : bytes;
}

}  // namespace winnow
