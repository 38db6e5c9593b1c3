#include "server/cache/page_table.h"

#include "winnow/status_macros.h"

namespace winnow {
namespace {

constexpr int64_t kEntryBytes = sizeof(int);

// Growing fourfold keeps down the number of page sizes, each of which occupies a slab.
int CapacityFor(int entries) {
  int capacity = 128;
  while (capacity < entries) capacity *= 4;
  return capacity;
}

}  // namespace

absl::StatusOr<PageTable::Reservation> PageTable::Reserve(Spares& spares, PageKind kind,
                                                          Account& device, Range indices) const {
  Reservation reservation = {.indices = indices, .page_bytes = kind.bytes};
  if (indices.size() == 0) return reservation;
  for (int i = indices.begin; i < indices.end; ++i) {
    if (i < size() && pages_[i - skipped_] && !pages_[i - skipped_].shared()) continue;
    WINNOW_ASSIGN_OR_RETURN(Page page, spares.Take(kind));
    reservation.pages.push_back(std::move(page));
  }
  if (indices.end > capacity_ || array_.shared()) {
    WINNOW_ASSIGN_OR_RETURN(reservation.array,
                            spares.Take({&device, CapacityFor(indices.end) * kEntryBytes}));
  }
  return reservation;
}

void PageTable::CountGrowth(PageKind kind, Account& device, int pages,
                            Spares::Counts& counts) const {
  if (pages == 0) return;
  // A fork costs a copy of the last page, and of the array.
  counts[kind] += pages - size() + 1;
  for (int capacity = CapacityFor(size()); capacity <= CapacityFor(pages);
       capacity = CapacityFor(capacity + 1)) {
    counts[{&device, capacity * kEntryBytes}] += 2;
  }
}

void PageTable::Commit(Reservation reservation, PendingChanges& changes) {
  const Range indices = reservation.indices;
  int index = indices.end - static_cast<int>(reservation.pages.size());
  if (index < indices.end) changes.entries.push_back({this, {index, indices.end}});
  if (reservation.array) {
    if (array_ && index > 0) {
      changes.copies.push_back({array_, reservation.array.address(), index * kEntryBytes});
    }
    array_ = std::move(reservation.array);
    capacity_ = CapacityFor(indices.end);
  }
  for (Page& page : reservation.pages) {
    if (index < size()) {
      Page& old = pages_[index - skipped_];
      if (old) changes.copies.push_back({old, page.address(), reservation.page_bytes});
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
