// The tokens of one layer that the device keeps, of a cache whose pages are in host memory.
//
// They are kept as the entries of read lists are: singly, or in blocks. Each head has its own
// slots for them, in *sets*, and the groups of keys are dealt to the sets in turn. A selected entry
// that is in no slot takes the one of its set that has gone unused for longest, or on a tie the
// first. If all are in use, it is read where it lies.
#pragma once

#include "kernels/page_pool.h"

namespace winnow {

struct HotTokens {
  static constexpr int kMostSetSlots = 256;

  struct Tag {
    uint32_t entry;
    uint32_t last_use;
  };

  // For each head a tag per token, and after all of those each head's packed page of `tokens`.
  Address memory = nullptr;
  int tokens = 0;  // A multiple of 8 blocks.
  int shift = 0;   // log2 of the tokens in an entry.
  // Slots that name this entry or a later one are empty. So new memory needs no clearing.
  uint32_t valid_entries = 0;
  uint32_t now = 0;       // Above 0.
  int* misses = nullptr;  // [kv_heads, sets], in tokens.

  static constexpr int64_t Bytes(const Geometry& g, int tokens) {
    return int64_t{g.kv_heads} * tokens * (int{sizeof(Tag)} + g.token_bytes());
  }

  constexpr int sets() const { return CeilDiv(tokens >> shift, kMostSetSlots); }
  constexpr int set_slots() const { return (tokens >> shift) / sets(); }
  constexpr int SetOf(int entry) const {
    return (entry >> std::max(0, kGroupShift - shift)) % sets();
  }

  WINNOW_ANYWHERE Tag* tags(int head, int set) const {
    return reinterpret_cast<Tag*>(memory) + int64_t{head} * tokens + int64_t{set} * set_slots();
  }
  // Empty slots are the oldest.
  constexpr Tag Checked(Tag tag) const { return tag.entry < valid_entries ? tag : Tag{~0U, 0}; }

  // One head's slots, as pages of one entry each.
  constexpr KvArrays OfHead(const Geometry& g, int head) const {
    const int64_t tags = int64_t{g.kv_heads} * tokens * int{sizeof(Tag)};
    KvArrays slots = KvArrays::Packed(g, memory + tags, 0, tokens).OfHead(head);
    for (PageArray* array : {&slots.keys, &slots.values, &slots.scales}) {
      array->page_stride = array->row_stride << shift;
    }
    return slots;
  }
};

}  // namespace winnow
