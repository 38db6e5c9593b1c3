#include "server/engine/region.h"

#include "server/engine/check.h"

namespace winnow {

absl::StatusOr<std::byte*> Region::At(uint64_t offset, int64_t bytes,
                                      absl::string_view field) const {
  if (host.empty()) return Invalid("%s has an offset, which only a lane gives a meaning", field);
  if (offset % 16 == 0 && offset <= host.size() &&
      std::cmp_less_equal(bytes, host.size() - offset)) {
    return host.data() + offset;
  }
  return Invalid("%s has %d bytes at offset %d, which must be a multiple of 16 and keep them within "
                 "the region's %d", field, bytes, offset, host.size());
}

}  // namespace winnow
