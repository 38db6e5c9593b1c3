#include "sequences/split.h"

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "transport/convert.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

absl::Status CheckRows(const TensorView* view, const std::string& field, int64_t rows) {
  if (view == nullptr) return absl::OkStatus();
  v1::Tensor described;
  WINNOW_RETURN_IF_ERROR(Describe(*view, field, described).status());
  if (!view->shape.empty() && view->shape[0] == rows && view->handle == nullptr)
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has shape [%s], and must hold a row for each of the %d tokens", field,
                      absl::StrJoin(view->shape, ", "), rows));
}

}  // namespace

absl::StatusOr<RowStarts> FindRows(std::span<const Item> items, const Arguments& arguments) {
  RowStarts starts = {0};
  for (int i = 0; const Item& item : items) {
    if (item.tokens < 0 || item.tokens > INT32_MAX) {
      return WithItemsAtFault(absl::InvalidArgumentError(absl::StrFormat(
                                  "item %d: its number of tokens is %d, and must be from 0 to %d",
                                  i, item.tokens, INT32_MAX)),
                              {i});
    }
    starts.push_back(starts[i++] + item.tokens);
  }
  const auto& [q, k, v, options] = arguments;
  const int64_t rows = starts.back();
  WINNOW_RETURN_IF_ERROR(CheckRows(q, "q", rows));
  WINNOW_RETURN_IF_ERROR(CheckRows(k, "k", rows));
  WINNOW_RETURN_IF_ERROR(CheckRows(v, "v", rows));
  if (options == nullptr) return starts;
  WINNOW_RETURN_IF_ERROR(CheckRows(IfSet(options->blocks), "blocks", rows));
  WINNOW_RETURN_IF_ERROR(CheckRows(IfSet(options->tokens), "tokens", rows));
  if (options->positions.empty() || std::ssize(options->positions) == rows) return starts;
  return absl::InvalidArgumentError(
      absl::StrFormat("positions has %d entries, and must have one for each of the %d tokens",
                      options->positions.size(), rows));
}

Slice::Slice(const Arguments& whole, const RowStarts& starts, std::span<const int> items) {
  const auto copy = [&](const TensorView* from) -> const TensorView* {
    if (from == nullptr) return nullptr;
    auto& [bytes, view] = copies_.emplace_back();
    view = {.dtype = from->dtype, .shape = from->shape};
    view.shape[0] = 0;
    for (const int item : items) view.shape[0] += starts[item + 1] - starts[item];
    bytes.reserve(Product(view.shape) * SizeOf(view.dtype));
    for (const int item : items) {
      const TensorView rows = SliceRows(*from, starts[item], starts[item + 1] - starts[item]);
      if (Product(rows.shape) > 0) Gather(rows, bytes.capacity(), bytes);
    }
    view.data = bytes.data();
    return &view;
  };
  arguments_ = {copy(whole.q), copy(whole.k), copy(whole.v)};
  if (whole.options == nullptr) return;
  arguments_.options = &(options_ = *whole.options);
  if (options_.blocks) options_.blocks = *copy(&*options_.blocks);
  if (options_.tokens) options_.tokens = *copy(&*options_.tokens);
  const std::vector<int64_t> positions = std::exchange(options_.positions, {});
  for (const int item : positions.empty() ? std::span<const int>() : items) {
    options_.positions.insert(options_.positions.end(), positions.begin() + starts[item],
                              positions.begin() + starts[item + 1]);
  }
}

}  // namespace winnow::client
