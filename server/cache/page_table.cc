#include "server/cache/page_table.h"

#include <bit>

#include "winnow/status_macros.h"

namespace winnow {
namespace {

constexpr int64_t kEntryBytes = sizeof(int);

int64_t ArrayBytes(int entries) {
  return std::bit_ceil<unsigned>(std::max(entries, 128)) * kEntryBytes;
}

}  // namespace

bool PageTable::NeedsArray(int size) const {
  return !array_ || array_.shared() || array_.kind().bytes < size * kEntryBytes;
}

absl::StatusOr<PageTable::Reservation> PageTable::Reserve(ReservedPages& reserved_pages,
                                                          PageKind kind, Account& device,
                                                          Range indices, int reserved) const {
  Reservation reservation = {.indices = indices, .page_bytes = kind.bytes};
  if (indices.size() == 0) return reservation;
  for (int i = indices.begin; i < indices.end; ++i) {
    if (i < size() && pages_[i - skipped_] && !pages_[i - skipped_].shared()) continue;
    WINNOW_ASSIGN_OR_RETURN(Page page, reserved_pages.Take(kind));
    reservation.pages.push_back(std::move(page));
  }
  if (NeedsArray(indices.end)) {
    WINNOW_ASSIGN_OR_RETURN(
        reservation.array,
        reserved_pages.Take({&device, ArrayBytes(std::max(indices.end, reserved))}));
  }
  return reservation;
}

int PageTable::CountShared(Range indices) const {
  int count = 0;
  for (int i = std::max(indices.begin, dropped_); i < std::min(indices.end, size()); ++i) {
    count += (*this)[i].shared() ? 1 : 0;
  }
  return count;
}

void PageTable::CountWrites(PageKind kind, Account& device, Range indices, int forks,
                            ReservedPages::Counts& counts) const {
  if (indices.end == 0) return;
  // A fork costs a copy of the last page, and of the array.
  counts[kind] += std::max(0, indices.end - size()) + CountShared(indices) + forks;
  counts[{&device, ArrayBytes(indices.end)}] += (NeedsArray(indices.end) ? 1 : 0) + forks;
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

void PageTable::Truncate(int size, ReservedPages& reserved_pages) {
  for (; !pages_.empty() && this->size() > size; pages_.pop_back()) {
    reserved_pages.Keep(std::move(pages_.back()));
  }
  if (size == 0) reserved_pages.Keep(std::exchange(*this, {}).array_);
}

void PageTable::DropBefore(int index) {
  for (; dropped_ < index; ++dropped_) pages_[dropped_ - skipped_] = {};
}

}  // namespace winnow
