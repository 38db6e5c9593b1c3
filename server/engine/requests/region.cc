#include "server/engine/requests/region.h"

#include "server/engine/requests/check.h"

namespace winnow {
namespace {

absl::StatusOr<std::byte*> Within(std::span<std::byte> memory, uint64_t offset, int64_t bytes,
                                  absl::string_view field) {
  if (offset % 16 == 0 && offset <= memory.size() &&
      std::cmp_less_equal(bytes, memory.size() - offset)) {
    return memory.data() + offset;
  }
  return Invalid(
      "%s has %d bytes at offset %d, which must be a multiple of 16 and keep them within the %d of "
      "the payload or the region",
      field, bytes, offset, memory.size());
}

}  // namespace

absl::StatusOr<const std::byte*> Region::Input(uint64_t offset, int64_t bytes,
                                               absl::string_view field) const {
  return Within(host.first(filled), offset, bytes, field);
}

absl::StatusOr<std::byte*> Region::Output(uint64_t offset, int64_t bytes) const {
  return Within(host, offset, bytes, "output");
}

}  // namespace winnow
