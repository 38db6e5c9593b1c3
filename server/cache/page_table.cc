#include "server/cache/page_table.h"

#include <algorithm>

#include "winnow/status_macros.h"

namespace winnow {
namespace {

constexpr int64_t kEntryBytes = sizeof(Address);

// Growing fourfold keeps down the number of page sizes, each of which occupies a slab.
int CapacityFor(int entries) {
  int capacity = 128;
  while (capacity < entries) capacity *= 4;
  return capacity;
}

}  // namespace

absl::StatusOr<PageTable::Reservation> PageTable::Reserve(Arena& arena, Arena& page_arena,
                                                          int64_t page_bytes, Range indices) const {
  Reservation reservation = {.indices = indices, .page_bytes = page_bytes};
  if (indices.size() == 0) return reservation;
  for (int i = indices.begin; i < indices.end; ++i) {
    if (i < size() && pages_[i - skipped_] && !pages_[i - skipped_].shared()) continue;
    WINNOW_ASSIGN_OR_RETURN(Page page, page_arena.Allocate(page_bytes));
    reservation.pages.push_back(std::move(page));
  }
  if (indices.end > capacity_ || array_.shared()) {
    WINNOW_ASSIGN_OR_RETURN(reservation.array,
                            arena.Allocate(CapacityFor(indices.end) * kEntryBytes));
  }
  return reservation;
}

void PageTable::Commit(Reservation reservation, std::vector<PendingCopy>& copies) {
  const Range indices = reservation.indices;
  if (reservation.array) {
    // The first page to be written keeps its entry too. A step may score it before it adds a unit.
    if (const int kept = std::min(size(), indices.begin + 1); array_ && kept > 0) {
      copies.push_back({array_, reservation.array.address(), kept * kEntryBytes});
    }
    array_ = std::move(reservation.array);
    capacity_ = CapacityFor(indices.end);
  }
  int index = indices.end - static_cast<int>(reservation.pages.size());
  for (Page& page : reservation.pages) {
    if (index < size()) {
      Page& old = pages_[index - skipped_];
      if (old) copies.push_back({old, page.address(), reservation.page_bytes});
      old = std::move(page);
    } else {
      pages_.push_back(std::move(page));
    }
    ++index;
  }
}

void PageTable::Truncate(int size) {
  if (size == 0) {
    *this = {};
  } else {
    pages_.resize(size - skipped_);
  }
}

void PageTable::DropBefore(int index) {
  for (; dropped_ < index; ++dropped_) pages_[dropped_ - skipped_] = {};
}

}  // namespace winnow
