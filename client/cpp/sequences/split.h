// A batch's tensors, taken apart by node and put together again. Their rows are the items' tokens.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "sequences/batch.h"

namespace winnow::client {

// What a call on a batch may take.
struct Arguments {
  const TensorView* q = nullptr;
  const TensorView* k = nullptr;
  const TensorView* v = nullptr;
  const AttentionOptions* options = nullptr;
};

inline const TensorView* IfSet(const std::optional<TensorView>& view) {
  return view ? &*view : nullptr;
}

// Where each item's rows begin, and where the last one's end.
using RowStarts = std::vector<int64_t>;

// Also checks that the arguments have those rows.
absl::StatusOr<RowStarts> FindRows(std::span<const Item> items, const Arguments& arguments);

// A copy of some items' rows.
class Slice {
 public:
  Slice(const Arguments& whole, const RowStarts& starts, std::span<const int> items);
  Slice(const Slice&) = delete;
  Slice& operator=(const Slice&) = delete;

  const Arguments& arguments() const { return arguments_; }

 private:
  struct Copy {
    std::string bytes;
    TensorView view;
  };

  std::deque<Copy> copies_;
  AttentionOptions options_;
  Arguments arguments_;
};

// The shares' replies, as if one node had answered for all.
v1::SessionResponse Merge(std::span<const v1::SessionResponse> replies,
                          std::span<const Share> shares, const RowStarts& starts);

}  // namespace winnow::client
