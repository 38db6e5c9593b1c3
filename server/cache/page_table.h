#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "server/cache/reserved_pages.h"

namespace winnow {

// A copy that the device owes. Holding the source keeps it from being freed or written until then.
struct PendingCopy {
  Page from;
  Address to;
  int64_t bytes;
};

class PageTable;

// Entries of a table's array that the device is yet to be given.
struct PendingEntries {
  const PageTable* table;
  Range indices;
};

// All that must happen before a write's tokens are stored. No part overlaps another.
struct PendingChanges {
  std::vector<PendingCopy> copies;
  std::vector<PendingEntries> entries;
};

// A list of pages, and the array of their numbers that kernels read.
//
// That array lives in a page too. Copying a PageTable therefore allocates nothing from the pool:
// both sides share everything, and whichever writes first makes its own copy. Only the entries that
// change are sent to the device.
class PageTable {
 public:
  PageTable() = default;
  // As if this many pages had been added and dropped.
  explicit PageTable(int dropped) : skipped_(dropped), dropped_(dropped) {}

  // Everything that a write needs from the pool. Dropping it gives that back.
  struct Reservation {
    Range indices;
    int64_t page_bytes = 0;
    std::vector<Page> pages;  // For the last of the indices: the first may be writable as it is.
    Page array;               // None if the current one will do.
  };

  // The range starts at the last page or just after it. A new array is charged to `device`, and has
  // room for the `reserved` pages too.
  absl::StatusOr<Reservation> Reserve(ReservedPages& reserved_pages, PageKind kind, Account& device,
                                      Range indices, int reserved) const;
  // Adds all that writing these pages may take, if the table is forked so often on the way.
  void CountWrites(PageKind kind, Account& device, Range indices, int forks,
                   ReservedPages::Counts& counts) const;
  // Makes those pages writable, once the device has made the changes.
  void Commit(Reservation reservation, PendingChanges& changes);

  void Truncate(int size, ReservedPages& reserved_pages);
  // Frees the pages before `index`. The others keep their indices.
  void DropBefore(int index);

  const Page& operator[](int index) const { return pages_[index - skipped_]; }
  int* array() const { return reinterpret_cast<int*>(array_.address()); }
  int CountShared(Range indices) const;
  // Of a copy.
  int64_t host_bytes() const { return std::ssize(pages_) * int64_t{sizeof(Page)}; }

 private:
  int size() const { return skipped_ + static_cast<int>(pages_.size()); }
  // Whether the array must be replaced before a table of this size is written.
  bool NeedsArray(int size) const;

  std::vector<Page> pages_;
  int skipped_ = 0;  // Indices before pages_[0].
  int dropped_ = 0;
  Page array_;
};

}  // namespace winnow
