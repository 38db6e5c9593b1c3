#include "kernels/cpu/primitives/rows.h"
#include "kernels/paged/arrays.h"
#include "kernels/selection/channel_spreads.h"
#include "kernels/settings.h"
#include "winnow/status_macros.h"

namespace winnow::paged {
namespace {

// Around the mean of their group, as a sketch sees them.
void AddKeys(const Geometry& g, Rows k, Range group, int head, ChannelSpreads& spreads) {
  std::vector<cpu::Channels> keys(group.size());
  cpu::Channels mean{};
  for (int token = group.begin; cpu::Channels& key : keys) {
    cpu::Widen(k.at(token++, head), g.head_dim, g.dtype, key.data());
    for (int c = 0; c < g.head_dim; ++c) mean[c] += key[c] / static_cast<float>(group.size());
  }
  for (const cpu::Channels& key : keys) spreads.AddKey(head, key.data(), mean.data());
}

}  // namespace

absl::StatusOr<std::vector<float>> FindChannelScales(const Array& q, const Array& k) {
  WINNOW_RETURN_IF_ERROR(
      CheckShape(k.shape, "k", {kAny, kAny, kAny}, "[tokens, kv_heads, head_dim]"));
  WINNOW_ASSIGN_OR_RETURN(
      const Geometry g,
      MakeGeometry(
          {.kv_heads = k.shape[1], .head_dim = k.shape[2], .dtype = k.dtype, .value_dim = 8}));
  WINNOW_ASSIGN_OR_RETURN(const Rows keys, RowsOf(k, {"k", kCpu, g.dtype, k.shape}));
  WINNOW_ASSIGN_OR_RETURN(
      const Rows queries,
      RowsOf(q, {"q", kCpu, g.dtype, {kAny, kAny, g.head_dim}, "[tokens, q_heads, head_dim]"}));
  WINNOW_RETURN_IF_ERROR(CheckMultiple("q_heads", q.shape[1], g.kv_heads, kMaxQueryHeads));
  WINNOW_RETURN_IF_ERROR(CheckRange("the number of queries", q.shape[0], 1, kMaxTokens));
  WINNOW_RETURN_IF_ERROR(CheckRange("the number of keys", k.shape[0], 2, kMaxTokens));

  ChannelSpreads spreads(g.kv_heads, g.head_dim);
  const int heads_per_kv = static_cast<int>(q.shape[1]) / g.kv_heads;
  cpu::Channels row;
  for (int token = 0; token < q.shape[0]; ++token) {
    for (int head = 0; head < q.shape[1]; ++head) {
      cpu::Widen(queries.at(token, head), g.head_dim, g.dtype, row.data());
      spreads.AddQuery(head / heads_per_kv, row.data(), heads_per_kv);
    }
  }
  const Range all = {0, static_cast<int>(k.shape[0])};
  for (int nth = 0; nth < all.pieces(kGroupTokens).end; ++nth) {
    for (int head = 0; head < g.kv_heads; ++head) {
      AddKeys(g, keys, all.within(nth, kGroupTokens), head, spreads);
    }
  }
  return spreads.Scales(1, 1);
}

}  // namespace winnow::paged
