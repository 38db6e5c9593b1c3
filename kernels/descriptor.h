// What the kernels are told about one sequence of a batch. `paged::Plan` fills descriptors on the
// device, from an engine's tensors. The server fills them on the host, since one of its launches
// mixes layers, selections and requests.
#pragma once

#include "kernels/hot.h"
#include "kernels/selection/sampling.h"
#include "kernels/selection/selector.h"

namespace winnow {

// A tensor of [tokens, heads, channels]. Strides are in bytes, and multiples of 16 as `data` is.
struct Rows {
  Address data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  static constexpr Rows Packed(const std::byte* data, int heads, int head_bytes) {
    return {const_cast<Address>(data), int64_t{heads} * head_bytes, head_bytes};
  }
  constexpr Address at(int row, int head) const {
    return data + row * token_stride + head * head_stride;
  }
};

// What tokens read if not all that they see: blocks, or single tokens. Both arrays are
// [tokens, kv_heads, width].
struct ReadLists {
  int* indices = nullptr;  // -1 is padding.
  int* pages = nullptr;    // The page that holds each, or ~slot for one that is hot.
  int width = 0;

  constexpr ReadLists of(int row, int kv_heads, int kv_head) const {
    const int64_t first = (int64_t{row} * kv_heads + kv_head) * width;
    return {indices + first, pages + first, width};
  }
};

// Keys are sketched times these, and queries meet the sketches over them.
struct ChannelScales {
  const float* values = nullptr;  // [kv_heads, head_dim], or null for all ones.

  constexpr ChannelScales of(const Geometry& g, int64_t kv_head) const {
    return {values == nullptr ? nullptr : values + kv_head * g.head_dim};
  }
  // Of the first head.
  constexpr float operator[](int channel) const { return values == nullptr ? 1 : values[channel]; }
};

// What tokens that sample need beside their lists.
struct Draws {
  float* weights = nullptr;  // As the lists.
  HeadBar* bars = nullptr;   // [tokens, kv_heads, stripes, heads_per_kv]
  int stripes = 0;
};

// A call's tensors and options. They have a *row* for each token. No Operands needs them all.
struct Operands {
  Rows q;
  Rows k;
  Rows v;
  Rows output;
  float* lse = nullptr;                // [tokens, q_heads]
  const float* sink_logits = nullptr;  // [q_heads], or null.
  float scale = 0;
  float soft_cap = 0;  // 0 for none.
  ChannelScales channel_scales;
  // These two fix the lots: the layer's number in the model, and that of KV head 0.
  int layer = 0;
  int first_head = 0;

  ReadLists lists;
  Draws draws;
  BandLists bands;
  // The caller wants the lists' indices and any weights whole: padded, and also for tokens that
  // read everything.
  bool reports_lists = false;

  float* scores = nullptr;  // For Reads::kNothing, with one token: [kv_heads, entries in view].
  // If blocks are weighed, these two may be set.
  float* skipped = nullptr;  // [tokens, q_heads]: the log of the mass not read.
  int* dropped = nullptr;    // [tokens, kv_heads]: the blocks that `mass` saved.
  HotTokens hot;             // If fetched. No two descriptors of a launch have the same.

  // A token of a list's entry, given that entry's page.
  WINNOW_ANYWHERE StoredToken Listed(const PagePool& pool, int kv_head, int page,
                                     int position) const {
    if (page >= 0) return pool.InPage(page, kv_head, position);
    const Geometry& g = pool.geometry;
    return hot.OfHead(g, kv_head).at(g, ~page, 0, position & ((1 << hot.shift) - 1));
  }
};

// What a descriptor's query tokens attend over.
enum class Reads : uint8_t {
  kAll,
  kSelected,     // What the selector picks.
  kBands,        // What sparse prefill picks. The planner makes this of kSelected.
  kNamedBlocks,  // Those that are in the lists already.
  kNamedTokens,
  kNothing,  // They only report their scores or priorities.
  kPadding,  // Their output is zero.
  kInvalid,  // Their output is NaN.
};

// Consecutive tokens of one layer of one sequence, to append or to attend with.
struct Descriptor {
  // Where its page tables begin, among the batch's.
  int64_t kv_table = 0;
  int64_t representation_table = 0;
  const Operands* operands = nullptr;  // Null for the batch's own.
  int first_row = 0;
  int tokens = 0;
  int position = 0;  // Of the first token. A query that stands below 0 sees nothing.
  int window = 0;    // 0 for none.
  Selector selector;
  int named = 0;  // How many blocks or tokens each list names.
  Reads reads = Reads::kSelected;
  bool causal = true;    // If not, all tokens stand at the same position.
  bool weighed = false;  // The mass that selection skips is estimated.
  bool fetched = false;  // It has one token, which reads through its hot tokens.
  bool stored = false;   // For a write: the pages have its tokens, which only need representing.

  constexpr Range positions() const { return {position, position + tokens}; }

  // What its nth token can see.
  constexpr Range View(int nth) const {
    const int end = std::max(0, position + (causal ? nth : 0) + 1);
    return {window > 0 ? std::max(0, end - window) : 0, end};
  }
  // What any of these tokens can see, and what all of them can.
  constexpr Range SeenByAny(Range nths) const {
    return {View(nths.begin).begin, View(nths.end - 1).end};
  }
  constexpr Range SeenByAll(Range nths) const {
    return {View(nths.end - 1).begin, View(nths.begin).end};
  }

  constexpr bool scored() const { return reads == Reads::kSelected || reads == Reads::kNothing; }
  constexpr bool sampled() const { return scored() && selector.samples; }
  constexpr bool attends() const { return reads < Reads::kNothing; }
  constexpr bool banded() const { return reads == Reads::kBands; }
  // Whether each token has lists of its own.
  constexpr bool listed() const {
    return attends() && !banded() && (reads != Reads::kAll || fetched);
  }

  // How many entries of its nth token's lists are in use, and log2 of the tokens in one.
  constexpr int ListSize(const Geometry& g, int nth) const {
    if (reads == Reads::kNamedBlocks || reads == Reads::kNamedTokens) return named;
    return attends() ? selector.PickFor(g, View(nth)).count : 0;
  }
  constexpr int ListShift(const Geometry& g) const {
    if (reads == Reads::kNamedBlocks) return g.block_shift();
    return reads == Reads::kNamedTokens ? 0 : selector.EntryShift(g);
  }
};

}  // namespace winnow
