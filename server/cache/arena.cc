#include "server/cache/arena.h"

#include <algorithm>
#include <bit>

namespace winnow {
namespace {

// Such pages are mostly operators', and soon freed. They take the end of a gap, so that the small
// ones that come meanwhile do not split it.
constexpr int64_t kLargePageBytes = 4 << 20;

}  // namespace

Arena::Arena(std::span<std::byte> memory)
    : base_(memory.data()),
      alignment_(std::max<int64_t>(256, std::bit_ceil(CeilDiv(memory.size(), size_t{1} << 31)))),
      total_bytes_(std::ssize(memory) / alignment_ * alignment_),
      free_bytes_(total_bytes_) {
  AddGap(0, total_bytes_);
}

Address Arena::Allocate(int64_t bytes) {
  const auto smallest = gaps_by_size_.lower_bound({bytes, 0});
  if (smallest == gaps_by_size_.end()) return nullptr;
  const auto [size, offset] = *smallest;
  const bool large = bytes >= kLargePageBytes;
  RemoveGap(offset, size);
  AddGap(large ? offset : offset + bytes, size - bytes);
  free_bytes_ -= bytes;
  ++pages_in_use_;
  return base_ + (large ? offset + size - bytes : offset);
}

void Arena::Free(Address address, int64_t bytes) {
  free_bytes_ += bytes;
  --pages_in_use_;
  int64_t begin = address - base_;
  int64_t end = begin + bytes;
  if (const auto next = gaps_.find(end); next != gaps_.end()) {
    end += next->second;
    RemoveGap(next->first, next->second);
  }
  if (const auto after = gaps_.lower_bound(begin); after != gaps_.begin()) {
    if (const auto [offset, size] = *std::prev(after); offset + size == begin) {
      RemoveGap(offset, size);
      begin = offset;
    }
  }
  AddGap(begin, end - begin);
}

int64_t Arena::CountRoomFor(int64_t bytes) const {
  int64_t count = 0;
  for (auto gap = gaps_by_size_.lower_bound({bytes, 0}); gap != gaps_by_size_.end(); ++gap) {
    count += gap->first / bytes;
  }
  return count;
}

void Arena::AddGap(int64_t offset, int64_t bytes) {
  if (bytes == 0) return;
  gaps_.emplace(offset, bytes);
  gaps_by_size_.emplace(bytes, offset);
}

void Arena::RemoveGap(int64_t offset, int64_t bytes) {
  gaps_.erase(offset);
  gaps_by_size_.erase({bytes, offset});
}

}  // namespace winnow
