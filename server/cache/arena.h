// The memory pool. Only addresses are handled here: the memory itself is never touched.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "kernels/geometry.h"

namespace winnow {

class Arena;

// A counted reference to a page, or to none. The page is freed with its last reference.
class Page {
 public:
  Page() = default;
  Page(const Page& other);
  Page(Page&& other) noexcept
      : arena_(other.arena_), address_(std::exchange(other.address_, nullptr)) {}
  Page& operator=(Page other) noexcept {
    std::swap(arena_, other.arena_);
    std::swap(address_, other.address_);
    return *this;
  }
  ~Page();

  explicit operator bool() const { return address_ != nullptr; }
  Address address() const { return address_; }
  // A shared page must be copied before it is written.
  bool shared() const;

 private:
  friend class Arena;
  Page(Arena* arena, Address address) : arena_(arena), address_(address) {}

  Arena* arena_ = nullptr;
  Address address_ = nullptr;
};

// Divides memory into equal slabs. A slab serves pages of one size, and is free for any size again
// once it is empty. A page larger than a slab takes consecutive ones. Not thread-safe.
class Arena {
 public:
  static constexpr int64_t kAlignment = 256;

  explicit Arena(std::span<std::byte> memory);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // RESOURCE_EXHAUSTED if there is no room.
  absl::StatusOr<Page> Allocate(int64_t bytes);

  int64_t total_bytes() const { return std::ssize(slabs_) * slab_bytes_; }
  // In empty slabs and in the free pages of the others.
  int64_t free_bytes() const { return free_bytes_; }
  int64_t pages_in_use() const { return pages_in_use_; }

 private:
  friend class Page;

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
  uint32_t& references(Address address);
  // The first of `count` consecutive empty slabs, or -1.
  int FindEmptySlabs(int64_t count) const;
  void OpenSlab(int index, int64_t page_bytes);
  void CloseSlab(int index);
  void Free(Address address);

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
