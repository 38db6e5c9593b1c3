#pragma once

#include <cerrno>
#include <fstream>
#include <sstream>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace winnow {

// A setting's file, such as a certificate. An empty path gives an empty text.
inline absl::StatusOr<std::string> ReadSetting(absl::string_view name, const std::string& path) {
  if (path.empty()) return "";
  errno = ENODATA;
  std::ostringstream text;
  if (text << std::ifstream(path).rdbuf()) return text.str();
  return absl::ErrnoToStatus(errno, absl::StrCat(name, ": cannot read ", path));
}

}  // namespace winnow
