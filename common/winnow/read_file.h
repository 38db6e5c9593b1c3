#pragma once

#include <array>
#include <cerrno>
#include <fstream>
#include <string>

#include "absl/status/statusor.h"
#include "winnow/invalid.h"

namespace winnow {

// A setting's file, such as a certificate. An empty path gives an empty text.
inline absl::StatusOr<std::string> ReadSetting(absl::string_view name, const std::string& path) {
  constexpr size_t kMostBytes = 64 << 20;
  std::string text;
  if (path.empty()) return text;
  errno = ENODATA;
  std::ifstream file(path);
  for (std::array<char, 1 << 14> buffer; file.read(buffer.data(), buffer.size()).gcount() > 0;) {
    if (text.append(buffer.data(), file.gcount()).size() > kMostBytes) {
      return Invalid("%s: %s must have at most %d bytes, and has more", name, path, kMostBytes);
    }
  }
  if (!text.empty()) return text;
  return absl::ErrnoToStatus(errno, absl::StrCat(name, ": cannot read ", path));
}

}  // namespace winnow
