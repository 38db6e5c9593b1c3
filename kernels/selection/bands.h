// Sparse prefill. See docs/prefill.md.
//
// Positions are cut into *bands* of 128. A band's queries share one list of the bands of keys that
// they read. It is chosen by the true attention of eight of them, the *probes*.
#pragma once

#include "kernels/geometry.h"
#include "winnow/selection.h"

namespace winnow {

inline constexpr int kBandTokens = 128;
inline constexpr int kBandProbes = 8;

// Of the band that has these of a call's queries. They are every 16th, or else the nearest there
// is.
constexpr int ProbePosition(Range queries, int nth) {
  const int own = queries.begin / kBandTokens * kBandTokens + (nth + 1) * kBandTokens / kBandProbes;
  return std::clamp(own - 1, queries.begin, queries.end - 1);
}

// What bands of queries read, for each KV head. A list names groups of keys, ascending, and ends
// with those of the band before and of its own.
struct BandLists {
  int* groups = nullptr;   // [bands, kv_heads, width]
  int* pages = nullptr;    // The page that holds each.
  int* skipped = nullptr;  // [bands, kv_heads]: how many tokens it leaves out.
  int width = 0;

  constexpr BandLists of(int band, int kv_heads, int kv_head) const {
    const int64_t list = int64_t{band} * kv_heads + kv_head;
    return {groups + list * width, pages + list * width, skipped + list, width};
  }
};

// The memory in which one band's probes leave their masses, if they see up to this many tokens.
constexpr int64_t ProbeBytes(int64_t q_heads, int tokens) {
  return q_heads * kBandProbes * CeilDiv(tokens, kBandTokens) * int{sizeof(float)};
}

}  // namespace winnow
