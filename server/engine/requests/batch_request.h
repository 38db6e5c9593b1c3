#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "kernels/call.h"
#include "server/engine/requests/input_tensor.h"
#include "winnow/selection.h"

namespace winnow {

// An Append, an Attend, a Step or a Score, not yet validated. It views its caller's memory.
// proto/winnow/v1/attention.proto explains the fields.
struct BatchRequest {
  // One sequence's share.
  struct Item {
    absl::string_view sequence;
    int64_t layer = 0;
    int64_t tokens = 0;
    // For writes.
    int64_t position = 0;
    uint64_t serial = 0;
    // For queries, in place of that of the options.
    std::optional<Selection> selection;
  };

  struct Options {
    bool names_reads() const { return blocks || tokens; }

    std::optional<Selection> selection;
    std::optional<double> scale;
    std::optional<double> soft_cap;
    std::optional<InputTensor> sink_logits;
    bool causal = true;
    // At most one of these two.
    std::optional<InputTensor> blocks;
    std::optional<InputTensor> tokens;
    bool return_blocks = false;
    bool return_mass = false;
    bool return_tokens = false;
  };

  // Whether an item has more tokens than decoding does, also if it speculates.
  bool has_long_runs() const {
    return std::ranges::any_of(
        items, [](const Item& item) { return item.tokens > kMostSpeculativeTokens; });
  }

  absl::string_view cache;
  std::vector<Item> items;

  // For writes.
  InputTensor k;
  std::optional<InputTensor> v;

  // For queries.
  InputTensor q;
  Options options;
  std::span<const int64_t> positions;  // May be empty.
};

}  // namespace winnow
