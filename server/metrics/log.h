#pragma once

#include <string>

#include "absl/status/status.h"

namespace winnow {

// Sends spdlog's lines to standard error, as "text" or as "json".
absl::Status StartLog(const std::string& format);

}  // namespace winnow
