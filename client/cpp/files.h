#pragma once

#include <cstdio>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace winnow::client {

// The file appears, with all that `write` put in it, only if that succeeds.
absl::Status WriteAtomically(const std::string& path,
                             absl::FunctionRef<absl::Status(std::FILE*)> write);

absl::StatusOr<std::string> ReadFile(const std::string& path);

}  // namespace winnow::client
