#include "server/engine/attention/named_reads.h"

#include <algorithm>

namespace winnow {

absl::StatusOr<NamedReads> NamedReads::Create(const Batch& batch,
                                              const BatchRequest::Options& options) {
  const Geometry& g = batch.geometry();
  const std::string field = options.blocks ? "blocks" : "tokens";
  const InputTensor& tensor = options.blocks ? *options.blocks : *options.tokens;
  const int run_tokens = options.blocks ? g.block_size : 1;
  const auto selects = [](const Batch::Item& item) { return item.request->selection.has_value(); };
  if (options.selection || std::ranges::any_of(batch.items, selects)) {
    return Invalid("selection cannot be combined with %s, which names what to read", field);
  }
  if (options.return_blocks || options.return_tokens) {
    return Invalid("return_%s cannot be combined with %s",
                   options.return_blocks ? "blocks" : "tokens", field);
  }
  WINNOW_RETURN_IF_ERROR(CheckIndices(tensor, field));
  WINNOW_RETURN_IF_ERROR(
      CheckShape(tensor, field, {batch.tokens, g.kv_heads, kAny}, "[tokens, kv_heads, n]"));
  WINNOW_RETURN_IF_ERROR(
      CheckRange("the last dimension of " + field, tensor.shape[2], 0, kMaxTokens / run_tokens));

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

int64_t NamedReads::Stage(const Layer& layer, int64_t row, StagedTokens& tokens,
                          Launch& launch) const {
  Descriptor& descriptor = tokens.descriptor;
  const int64_t count = descriptor.tokens * entries();
  const auto indices = launch.Input<int>(count);
  const auto pages = launch.Input<int>(count);
  int64_t read = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto index = static_cast<int>(indices_[row * entries() + i]);
    const Range view = descriptor.View(static_cast<int>(i / entries()));
    const int visible = std::max(0, view.within(index, run_tokens_).size());
    indices.host[i] = visible > 0 ? index : -1;
    pages.host[i] =
        visible > 0 ? layer.kv()[index * run_tokens_ / geometry_.page_tokens].number() : 0;
    read += visible;
  }
  descriptor.reads = run_tokens_ > 1 ? Reads::kNamedBlocks : Reads::kNamedTokens;
  descriptor.named = width_;
  tokens.operands.lists = {indices.device, pages.device, width_};
  return read * geometry_.token_bytes();
}

}  // namespace winnow
