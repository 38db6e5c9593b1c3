// Errors for bad input. Each names the field, its value and the limit.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/types/span.h"

namespace winnow {

template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

inline absl::Status CheckRange(absl::string_view field, int64_t value, int64_t least,
                               int64_t most) {
  if (least <= value && value <= most) return absl::OkStatus();
  return Invalid("%s is %d, and must be from %d to %d", field, value, least, most);
}

inline absl::Status CheckMultiple(absl::string_view field, int64_t value, int step, int64_t most,
                                  absl::string_view when = "") {
  if (value >= step && value <= most && value % step == 0) return absl::OkStatus();
  return Invalid("%s is %d, and must be a multiple of %d from %d to %d%s", field, value, step, step,
                 most, when);
}

// Finite and above zero, also as a float.
inline absl::Status CheckPositive(absl::string_view field, double value) {
  using Float = std::numeric_limits<float>;
  if (Float::min() <= value && value <= Float::max()) return absl::OkStatus();
  return Invalid("%s is %g, and must be finite and above 0", field, value);
}

// A dimension that may have any size.
inline constexpr int64_t kAny = -1;

// Such as "[2, any, 8]".
inline std::string Format(absl::Span<const int64_t> shape) {
  const auto dimension = [](std::string* out, int64_t size) {
    absl::StrAppend(out, size == kAny ? "any" : absl::StrCat(size));
  };
  return absl::StrCat("[", absl::StrJoin(shape, ", ", dimension), "]");
}

// `meaning` names the dimensions: "[tokens, kv_heads, head_dim]".
inline absl::Status CheckShape(absl::Span<const int64_t> given, absl::string_view field,
                               absl::Span<const int64_t> shape, absl::string_view meaning) {
  const auto fits = [](int64_t size, int64_t wanted) { return wanted == kAny || size == wanted; };
  if (std::ranges::equal(given, shape, fits)) return absl::OkStatus();
  return Invalid("%s has shape %s, and must be %s = %s", field, Format(given), meaning,
                 Format(shape));
}

}  // namespace winnow
