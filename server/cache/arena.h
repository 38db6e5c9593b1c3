// The memory pool. Only addresses are handled here: the memory itself is never touched.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "kernels/page_pool.h"

namespace winnow {

// Divides memory into equal slabs. A run of slabs, usually of one, serves pages of one size, and is
// free for any size again once it is empty. Not thread-safe.
class Arena {
 public:
  explicit Arena(std::span<std::byte> memory);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // A page with one reference, or null if there is no room. `bytes` is a multiple of alignment().
  // If `many` of this size will follow, a longer run may be opened, which they fill better.
  Address Allocate(int64_t bytes, bool many);
  uint32_t& references(Address address);
  // Returns the page's size.
  int64_t Free(Address address);

  // Kernels know a page by its number, which counts this many bytes at a time and fits an int.
  int64_t alignment() const { return alignment_; }
  int NumberOf(Address address) const { return static_cast<int>((address - base_) / alignment_); }
  PagePool::Memory memory() const { return {base_, alignment_}; }

  int64_t total_bytes() const { return std::ssize(slabs_) * slab_bytes_; }
  // In empty slabs and in the free pages of the others.
  int64_t free_bytes() const { return free_bytes_; }
  int64_t pages_in_use() const { return pages_in_use_; }

 private:
  struct Slab {
    int first = 0;  // Of its run. Only that one has the rest.
    int count = 0;
    int64_t page_bytes = 0;
    std::vector<uint32_t> references;  // Per page.
    std::vector<uint32_t> free_pages;
  };

  struct Location {
    int slab;
    uint32_t page;
  };

  Location Locate(Address address) const;
  // The first of `count` consecutive empty slabs, or -1.
  int FindEmptySlabs(int64_t count) const;
  // The shortest run that pages of this size nearly fill.
  int64_t SnugRun(int64_t page_bytes) const;
  // False if there is no room.
  bool OpenRun(int64_t count, int64_t page_bytes);
  void CloseRun(int index);

  Address base_;
  int64_t alignment_;
  int64_t slab_bytes_;
  std::vector<Slab> slabs_;
  absl::btree_set<int> empty_;
  // By page size, the runs that have a free page.
  absl::flat_hash_map<int64_t, absl::btree_set<int>> open_;
  int64_t free_bytes_;
  int64_t pages_in_use_ = 0;
};

}  // namespace winnow
