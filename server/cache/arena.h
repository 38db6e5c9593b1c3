// The memory pool. Only addresses are handled here: the memory itself is never touched.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "kernels/geometry.h"

namespace winnow {

// Divides memory into equal slabs. A slab serves pages of one size, and is free for any size again
// once it is empty. A page larger than a slab takes consecutive ones. Not thread-safe.
class Arena {
 public:
  static constexpr int64_t kAlignment = 256;

  explicit Arena(std::span<std::byte> memory);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // A page with one reference, or null if there is no room. `bytes` is a multiple of kAlignment.
  Address Allocate(int64_t bytes);
  uint32_t& references(Address address);
  // Returns the page's size.
  int64_t Free(Address address);

  int64_t total_bytes() const { return std::ssize(slabs_) * slab_bytes_; }
  // In empty slabs and in the free pages of the others.
  int64_t free_bytes() const { return free_bytes_; }
  int64_t pages_in_use() const { return pages_in_use_; }

 private:
  struct Slab {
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
  void OpenSlab(int index, int64_t page_bytes);
  void CloseSlab(int index);

  Address base_;
  int64_t slab_bytes_;
  std::vector<Slab> slabs_;
  absl::btree_set<int> empty_;
  // By page size, the slabs that have a free page.
  absl::flat_hash_map<int64_t, absl::btree_set<int>> open_;
  int64_t free_bytes_;
  int64_t pages_in_use_ = 0;
};

}  // namespace winnow
