#pragma once

#include <cstdio>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace winnow::client {

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

// The file appears, with all that `write` put in it, only if that succeeds. One that is there
// keeps its mode and owner, and a symbolic link is followed. A pipe or a device is just written.
absl::Status WriteAtomically(const std::string& path,
                             absl::FunctionRef<absl::Status(std::FILE*)> write);

}  // namespace winnow::client
