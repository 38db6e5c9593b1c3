#pragma once

#include <random>
#include <string>

#include "absl/strings/str_format.h"

namespace winnow {

// From the system's source of entropy, so fit for secrets. `digits` is a multiple of 8.
inline std::string RandomHex(size_t digits) {
  thread_local std::random_device entropy("/dev/urandom");
  std::string text;
  while (text.size() < digits) absl::StrAppendFormat(&text, "%08x", entropy());
  return text;
}

}  // namespace winnow
