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
  Address device = nullptr;  // From Backend::Pin, or null if it is not pinned after all.
  size_t filled = 0;         // Inputs lie within this many bytes.

  // `field` names the offset in errors.
  absl::StatusOr<const std::byte*> Input(uint64_t offset, int64_t bytes,
                                         absl::string_view field) const;
  absl::StatusOr<std::byte*> Output(uint64_t offset, int64_t bytes) const;

  // Where the device finds this byte, or null if that lies elsewhere.
  Address OnDevice(const void* data) const {
    const auto offset =
        reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(host.data());
    return device != nullptr && offset < host.size() ? device + offset : nullptr;
  }
};

}  // namespace winnow
