#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define WINNOW_RETURN_IF_ERROR(...)                                    \
  do {                                                                 \
    if (absl::Status error = (__VA_ARGS__); !error.ok()) return error; \
  } while (false)

#define WINNOW_ASSIGN_OR_RETURN(target, ...) \
  WINNOW_ASSIGN_OR_RETURN_VIA(WINNOW_JOIN(status_or_, __LINE__), target, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define WINNOW_ASSIGN_OR_RETURN_VIA(temporary, target, ...) \
  auto temporary = (__VA_ARGS__);                           \
  if (!temporary.ok()) return temporary.status();           \
  target = *std::move(temporary)
// NOLINTEND(bugprone-macro-parentheses)

#define WINNOW_JOIN(a, b) WINNOW_PASTE(a, b)
#define WINNOW_PASTE(a, b) a##b
