// The memory pool. Only addresses are handled here: the memory itself is never touched.
#pragma once

#include <cstdint>
#include <span>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "kernels/page_pool.h"

namespace winnow {

// Gives each page the smallest gap that holds it. Neighbouring gaps merge, so what pages of one
// size leave serves any other size, and no page keeps more than its own bytes. Not thread-safe.
class Arena {
 public:
  explicit Arena(std::span<std::byte> memory);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Null if there is no room. In these three, `bytes` is a multiple of alignment().
  Address Allocate(int64_t bytes);
  void Free(Address address, int64_t bytes);
  // How many pages of this size the gaps hold.
  int64_t CountRoomFor(int64_t bytes) const;

  // Kernels know a page by its number, which counts this many bytes at a time and fits an int.
  int64_t alignment() const { return alignment_; }
  int NumberOf(Address address) const { return static_cast<int>((address - base_) / alignment_); }
  PagePool::Memory memory() const { return {base_, alignment_}; }

  int64_t total_bytes() const { return total_bytes_; }
  int64_t free_bytes() const { return free_bytes_; }
  int64_t pages_in_use() const { return pages_in_use_; }

 private:
  void AddGap(int64_t offset, int64_t bytes);
  void RemoveGap(int64_t offset, int64_t bytes);

  Address base_;
  int64_t alignment_;
  int64_t total_bytes_;
  int64_t free_bytes_;
  int64_t pages_in_use_ = 0;
  // The same gaps twice: their sizes by offset, and as pairs of a size and an offset.
  absl::btree_map<int64_t, int64_t> gaps_;
  absl::btree_set<std::pair<int64_t, int64_t>> gaps_by_size_;
};

}  // namespace winnow
