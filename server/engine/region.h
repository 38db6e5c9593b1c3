#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/geometry.h"

namespace winnow {

// Pinned memory that a caller shares with the engine, which the device reads and writes in place.
// The caller may change it at any time, so it holds only numbers that steer no access: q, k, v and
// outputs.
struct Region {
  std::span<std::byte> host;
  Address device = nullptr;  // From Backend::Pin.

  // `field` names the offset in errors.
  absl::StatusOr<std::byte*> At(uint64_t offset, int64_t bytes, absl::string_view field) const;

  // Where the device finds this byte, or null if that lies elsewhere.
  Address OnDevice(const void* data) const {
    const auto offset = reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(host.data());
    return offset < host.size() ? device + offset : nullptr;
  }
};

}  // namespace winnow
