#include "server/cache/arena.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

namespace winnow {
namespace {

// Large slabs waste little at their ends, but even a small pool needs one for each page size.
int64_t SlabBytes(size_t pool_bytes) {
  return std::clamp<int64_t>(static_cast<int64_t>(std::bit_floor(pool_bytes / 64)), 64 << 10,
                             2 << 20);
}

}  // namespace

Arena::Arena(std::span<std::byte> memory)
    : base_(memory.data()),
      alignment_(std::max<int64_t>(256, std::bit_ceil(CeilDiv(memory.size(), size_t{1} << 31)))),
      slab_bytes_(SlabBytes(memory.size())),
      slabs_(memory.size() / slab_bytes_),
      free_bytes_(total_bytes()) {
  for (int i = 0; i < std::ssize(slabs_); ++i) empty_.insert(empty_.end(), i);
}

Address Arena::Allocate(int64_t bytes, bool many) {
  if (!open_.contains(bytes) && !(many && OpenRun(SnugRun(bytes), bytes)) &&
      !OpenRun(CeilDiv(bytes, slab_bytes_), bytes)) {
    return nullptr;
  }
  absl::btree_set<int>& open = open_[bytes];
  const int index = *open.begin();
  Slab& slab = slabs_[index];
  const uint32_t page = slab.free_pages.back();
  slab.free_pages.pop_back();
  slab.references[page] = 1;
  if (slab.free_pages.empty()) open.erase(index);
  if (open.empty()) open_.erase(bytes);
  free_bytes_ -= bytes;
  ++pages_in_use_;
  return base_ + index * slab_bytes_ + page * bytes;
}

Arena::Location Arena::Locate(Address address) const {
  const int64_t offset = address - base_;
  const int slab = slabs_[offset / slab_bytes_].first;
  return {slab, static_cast<uint32_t>((offset - slab * slab_bytes_) / slabs_[slab].page_bytes)};
}

uint32_t& Arena::references(Address address) {
  const auto [slab, page] = Locate(address);
  return slabs_[slab].references[page];
}

int Arena::FindEmptySlabs(int64_t count) const {
  if (std::cmp_greater(count, empty_.size())) return -1;
  // Single slabs come from the front and runs from the back, so that long runs stay available.
  if (count == 1) return *empty_.begin();
  int run = 0;
  int previous = -1;
  for (auto slab = empty_.rbegin(); slab != empty_.rend(); previous = *slab++) {
    run = *slab + 1 == previous ? run + 1 : 1;
    if (run == count) return *slab;
  }
  return -1;
}

int64_t Arena::SnugRun(int64_t page_bytes) const {
  // A run that is barely used must not keep much of the pool from other sizes.
  const int64_t longest = std::min<int64_t>(16, std::ssize(slabs_) / 64);
  const int64_t shortest = CeilDiv(page_bytes, slab_bytes_);
  for (int64_t count = shortest; count <= longest; ++count) {
    if (count * slab_bytes_ % page_bytes <= count * slab_bytes_ / 32) return count;
  }
  return shortest;
}

bool Arena::OpenRun(int64_t count, int64_t page_bytes) {
  const int index = FindEmptySlabs(count);
  if (index < 0) return false;
  for (int i = index; i < index + count; ++i) {
    empty_.erase(i);
    slabs_[i].first = index;
  }
  const int64_t pages = count * slab_bytes_ / page_bytes;
  Slab& slab = slabs_[index];
  slab.count = static_cast<int>(count);
  slab.page_bytes = page_bytes;
  slab.references.assign(pages, 0);
  slab.free_pages.resize(pages);
  std::iota(slab.free_pages.rbegin(), slab.free_pages.rend(), 0);
  open_[page_bytes].insert(index);
  free_bytes_ -= count * slab_bytes_ - pages * page_bytes;
  return true;
}

void Arena::CloseRun(int index) {
  const Slab& slab = slabs_[index];
  for (int i = 0; i < slab.count; ++i) empty_.insert(index + i);
  absl::btree_set<int>& open = open_[slab.page_bytes];
  open.erase(index);
  if (open.empty()) open_.erase(slab.page_bytes);
  free_bytes_ += slab.count * slab_bytes_ - std::ssize(slab.references) * slab.page_bytes;
}

int64_t Arena::Free(Address address) {
  const auto [index, page] = Locate(address);
  Slab& slab = slabs_[index];
  if (slab.free_pages.empty()) open_[slab.page_bytes].insert(index);
  slab.free_pages.push_back(page);
  free_bytes_ += slab.page_bytes;
  --pages_in_use_;
  if (slab.free_pages.size() == slab.references.size()) CloseRun(index);
  return slab.page_bytes;
}

}  // namespace winnow
