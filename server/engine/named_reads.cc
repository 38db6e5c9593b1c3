#include "server/engine/named_reads.h"

#include <algorithm>

namespace winnow {

absl::StatusOr<NamedReads> NamedReads::Create(const Batch& batch,
                                              const v1::AttentionOptions& options) {
  const Geometry& g = batch.geometry();
  const std::string field = options.has_blocks() ? "blocks" : "tokens";
  const v1::Tensor& tensor = options.has_blocks() ? options.blocks() : options.tokens();
  const int run_tokens = options.has_blocks() ? g.block_size : 1;
  const auto selects = [](const Batch::Item& item) { return item.request->has_selection(); };
  if (options.has_selection() || std::ranges::any_of(batch.items, selects)) {
    return Invalid("selection cannot be combined with %s, which names what to read", field);
  }
  if (options.return_blocks()) return Invalid("return_blocks cannot be combined with %s", field);
  WINNOW_RETURN_IF_ERROR(CheckIndices(tensor, field));
  WINNOW_RETURN_IF_ERROR(
      CheckShape(tensor, field, {batch.tokens, g.kv_heads, kAny}, "[tokens, kv_heads, n]"));
  WINNOW_RETURN_IF_ERROR(CheckRange("the last dimension of " + field, tensor.shape(2), 0,
                                    Layer::kMaxTokens / run_tokens));

  const NamedReads named(g, tensor, run_tokens);
  WINNOW_RETURN_IF_ERROR(
      CheckItems(batch.size(), [&](int i) { return named.CheckItem(batch.items[i], field); }));
  return named;
}

absl::Status NamedReads::CheckItem(const Batch::Item& item, const std::string& field) const {
  const int count = CeilDiv(item.length, run_tokens_);
  std::vector<bool> seen(count);
  const int64_t end = (item.first_row + item.tokens) * entries();
  for (int64_t first = item.first_row * entries(); first < end; first += width_) {
    for (int64_t i = first; i < first + width_; ++i) {
      const int64_t index = indices_[i];
      if (index == -1) continue;
      if (index < 0 || index >= count)
        return CheckRange(indices_.Name(field, i), index, -1, count - 1);
      if (seen[index]) {
        return Invalid("%s is %d, which that token and head name already", indices_.Name(field, i),
                       index);
      }
      seen[index] = true;
    }
    for (int64_t i = first; i < first + width_; ++i) {
      if (indices_[i] >= 0) seen[indices_[i]] = false;
    }
  }
  return absl::OkStatus();
}

ReadList NamedReads::Stage(const Layer& layer, int64_t row, Range view, Launch& launch,
                           int64_t& bytes_read) const {
  const auto indices = launch.Input<int>(entries());
  const auto addresses = launch.Input<Address>(entries());
  for (int64_t i = 0; i < entries(); ++i) {
    const auto index = static_cast<int>(indices_[row * entries() + i]);
    const int first = index * run_tokens_;
    const int visible = std::min(first + run_tokens_, view.end) - std::max(first, view.begin);
    indices.host[i] = visible > 0 ? index : -1;
    addresses.host[i] = nullptr;
    if (visible <= 0) continue;
    addresses.host[i] = layer.kv()[first / geometry_.block_size] +
                        geometry_.head_offset(static_cast<int>(i / width_));
    bytes_read += int64_t{visible} * geometry_.token_bytes();
  }
  return {indices.device, addresses.device, width_, run_tokens_};
}

}  // namespace winnow
