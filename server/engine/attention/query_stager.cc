#include "server/engine/attention/query_stager.h"

#include <algorithm>

namespace winnow {
namespace {

// A query token takes at most this many pieces of each part of the workspace.
constexpr int64_t kPadding = 8 * Launch::kAlignment;

absl::Status CheckScoreOptions(const QueryPlan& plan) {
  if (plan.named || plan.options->return_blocks || plan.options->return_tokens ||
      plan.options->return_mass || plan.options->sink_logits) {
    return Invalid(
        "blocks, tokens, return_blocks, return_tokens, return_mass and sink_logits have no meaning "
        "for Score");
  }
  return CheckItems(plan.batch->size(), [&](int i) {
    if (plan.selectors[i].mass > 0) return Invalid("selection.mass has no meaning for Score");
    const bool dense = plan.SelectionOf(plan.batch->items[i]).dense;
    return dense ? Invalid("selection is dense, which has no scores") : absl::OkStatus();
  });
}

}  // namespace

QueryStager::QueryStager(QueryPlan plan, Reply reply, const CallOptions& call)
    : plan_(std::move(plan)), call_(&call), scales_(plan_.batch->size()) {
  if (auto* const* result = std::get_if<AttentionResult*>(&reply)) {
    result_ = *result;
  } else {
    scores_ = std::get<Scores*>(reply);
  }
}

absl::StatusOr<QueryStager> QueryStager::Create(QueryPlan plan, Reply reply,
                                                const CallOptions& call, const Launch& launch) {
  QueryStager stager(std::move(plan), reply, call);
  const QueryPlan& p = stager.plan_;
  if (stager.scores_ != nullptr) WINNOW_RETURN_IF_ERROR(CheckScoreOptions(p));
  int widest = 0;
  int longest = 0;
  WINNOW_RETURN_IF_ERROR(CheckItems(p.batch->size(), [&](int i) {
    for (int token = 0, count = 1; token < p.batch->items[i].tokens; token += count) {
      const Range band = stager.BandFrom({i, token});
      count = std::max(1, band.size());
      const Pick pick = stager.PickAt({i, token});
      widest = std::max(widest, pick.count);
      longest = std::max(longest, pick.entries.end);
      if (const int per_pass = stager.TokensPerPass(launch);
          !stager.IsDense(pick) || count > 1 || token % per_pass == 0) {
        stager.cost_ += CeilDiv(count, per_pass) * stager.CostOf(pick, launch);
      }
      if (const Launch::Need need = stager.NeedOf(pick, band); !launch.CouldFit(need)) {
        return absl::ResourceExhaustedError(
            absl::StrFormat("%s needs %d bytes in, %d out and %d of scratch, and gets at most 1/8, "
                            "1/8 and 3/4 of the server's --workspace",
                            count > 1 ? "one band of a prompt" : "one query token", need.inputs,
                            need.outputs, need.scratch));
      }
    }
    return absl::OkStatus();
  }));
  WINNOW_RETURN_IF_ERROR(stager.result_ != nullptr ? stager.AllocateResult(widest)
                                                   : stager.AllocateScores(longest));
  return stager;
}

Range QueryStager::BandFrom(Cursor at) const {
  const Batch::Item& item = plan_.batch->items[at.item];
  if (plan_.selectors[at.item].prefill_mass == 0) return {};
  const int position = plan_.Position(item, at.token);
  if (position < Prefill::kExactTokens) return {};
  return Range{position, item.length}.within(position / kBandTokens, kBandTokens);
}

Launch::Need QueryStager::NeedOf(const Pick& pick, Range band) const {
  const Geometry& g = geometry();
  const int64_t list_bytes = kWord * g.kv_heads * pick.count;
  Launch::Need need = {.inputs = plan_.q_bytes() + plan_.q_heads * kWord + kPadding,
                       .outputs = plan_.output_bytes() + plan_.q_heads * kWord + kPadding};
  if (band.size() > 0) {
    // A descriptor's lists are as wide as its last band needs, and it has no more than a launch.
    const int width = CeilDiv(band.end + kMaxLaunchEntries, kGroupTokens);
    return {band.size(), band.size() * need.inputs, band.size() * need.outputs + kWord * g.kv_heads,
            kPadding + ProbeBytes(plan_.q_heads, band.end) + 2 * kWord * g.kv_heads * width};
  }
  if (plan_.named) need.inputs += plan_.named->input_bytes();
  if (on_host()) {
    const HotTokens hot = {.tokens = plan_.batch->layout().hot_tokens};
    need.outputs += kWord * g.kv_heads * hot.sets();
    // An exact query has a list only if it can all be hot.
    if (pick.count << pick.shift <= hot.tokens) need.scratch = kPadding + 2 * list_bytes;
  }
  if (IsScored(pick)) {
    const int64_t weights_bytes = pick.stripes > 0 ? list_bytes : 0;
    const int64_t bars_bytes = BarCount(pick) * int64_t{sizeof(HeadBar)};
    need.inputs += g.sketched() ? kWord * g.kv_heads * g.head_dim : 0;  // Channel scales.
    need.scratch = kPadding + ScoringBytes(pick) + 2 * list_bytes + weights_bytes + bars_bytes;
    const BatchRequest::Options& options = *plan_.options;
    if (scores_ != nullptr) need.outputs += kWord * g.kv_heads * pick.entries.size();
    if (options.return_blocks || options.return_tokens) need.outputs += list_bytes + weights_bytes;
    need.outputs += (plan_.q_heads + g.kv_heads) * kWord + (options.return_mass ? bars_bytes : 0);
  }
  return need;
}

int QueryStager::TokensPerPass(const Launch& launch) const {
  return CeilDiv(launch.heads_per_pass(), plan_.q_heads / geometry().kv_heads);
}

int64_t QueryStager::CostOf(const Pick& pick, const Launch& launch) const {
  const int passes = CeilDiv(plan_.q_heads / geometry().kv_heads, launch.heads_per_pass());
  return passes * (IsDense(pick) ? 2 : 1) * BytesRead(geometry(), pick) +
         (on_host() ? Launch::kTransferCost * KvBytes(geometry(), pick.tokens) : 0);
}

const Batch::Item* QueryStager::Seek(Cursor& cursor) const {
  for (; cursor.item < plan_.batch->size(); cursor = {cursor.item + 1, 0}) {
    const Batch::Item& item = plan_.batch->items[cursor.item];
    if (cursor.token < item.tokens) return &item;
  }
  return nullptr;
}

int64_t QueryStager::Admit(int64_t first, Launch& launch) {
  const int tokens_per_pass = TokensPerPass(launch);
  Launch::Need need = {.entries = 0};
  const Batch& batch = *plan_.batch;
  int scaled = -1;  // The last item whose scales are staged.
  for (Cursor at = next_; Seek(at) != nullptr && RowOf(at) == first + need.entries;) {
    const Range band = BandFrom(at);
    const int count = std::max(1, band.size());
    const Pick pick = PickAt(at);
    const bool rides =
        IsDense(pick) && band.size() == 0 && need.entries > 0 && at.token % tokens_per_pass > 0;
    const bool allowed = launch.allowance > Launch::kTransferCost * (need.inputs + need.outputs);
    const Launch::Need more = need + NeedOf(pick, band);
    if (!(allowed || rides) || !launch.Fits(more)) break;
    if (IsScored(pick) && std::exchange(scaled, at.item) != at.item) {
      // Sketching a layer again takes an entry of its own.
      if (!launch.Fits(more + Launch::Need{})) break;
      const std::optional<ChannelScales> scales =
          batch.ScalesForQuery(batch.items[at.item], launch);
      if (!scales) break;
      scales_[at.item] = *scales;
    }
    need = more;
    if (!rides) launch.allowance -= CeilDiv(count, tokens_per_pass) * CostOf(pick, launch);
    at.token += count;
  }
  return need.entries;
}

}  // namespace winnow
