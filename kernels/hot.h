// The blocks of one layer that the device keeps, of a cache whose pages are in host memory.
//
// Each head has its own slots. A selected block that is in none takes the slot that has gone
// unused for longest, or on a tie the first. If all are in use, it is read where it lies.
#pragma once

#include "kernels/page_pool.h"

namespace winnow {

inline constexpr int kMaxHotSlots = 2048;

struct HotBlocks {
  struct Tag {
    uint32_t block;
    uint32_t last_use;
  };

  Address memory = nullptr;  // [kv_heads, slots] of tags, and then of blocks.
  int slots = 0;             // A multiple of 8.
  // Slots that name this block or a later one are empty. So new memory needs no clearing.
  uint32_t valid_blocks = 0;
  uint32_t now = 0;       // Above 0.
  int* misses = nullptr;  // [kv_heads]

  static constexpr int64_t Bytes(const Geometry& g, int slots) {
    return int64_t{g.kv_heads} * slots * (int{sizeof(Tag)} + g.block_bytes());
  }

  WINNOW_ANYWHERE Tag* tags(int head) const {
    return reinterpret_cast<Tag*>(memory) + head * slots;
  }
  // Empty slots are the oldest.
  constexpr Tag Checked(Tag tag) const { return tag.block < valid_blocks ? tag : Tag{~0U, 0}; }

  // A slot is laid out as a packed page of one head and one block.
  constexpr Address block(const Geometry& g, int head, int slot) const {
    return memory + int64_t{g.kv_heads} * slots * sizeof(Tag) +
           (int64_t{head} * slots + slot) * g.block_bytes();
  }
  constexpr KvArrays OfHead(const Geometry& g, int head) const {
    return KvArrays::Packed(g, block(g, head, 0), g.block_bytes(), g.block_size);
  }

  // Where a slot's byte comes from, given the first token of its block in a packed page.
  WINNOW_ANYWHERE static const std::byte* Source(const Geometry& g, StoredToken first, int byte) {
    const int values = g.block_size * g.stored_bytes(g.head_dim);
    const int scales = g.block_size * g.stored_bytes(g.token_channels());
    if (byte < values) return first.key.data + byte;
    if (byte < scales) return first.value.data + (byte - values);
    return reinterpret_cast<const std::byte*>(first.key.scale) + (byte - scales);
  }
};

}  // namespace winnow
