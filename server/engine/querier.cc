#include "server/engine/querier.h"

#include <algorithm>
#include <numeric>

namespace winnow {
namespace {

constexpr int64_t kWord = 4;  // A float or an int.
// A query token takes at most this many pieces of each part of the workspace.
constexpr int64_t kPadding = 8 * Launch::kAlignment;
// Dense queries of one item read the keys once for this many heads, and then take twice as long
// over them as reading does.
constexpr int kColumnsPerPass = 128;

int64_t KvBytes(const Geometry& g, const Pick& pick) {
  return int64_t{g.kv_heads} * pick.tokens * g.token_bytes();
}

absl::Status CheckScoreOptions(const QueryPlan& plan) {
  if (plan.named || plan.options->return_blocks() || plan.options->return_mass() ||
      plan.options->has_sink_logits()) {
    return Invalid(
        "blocks, tokens, return_blocks, return_mass and sink_logits have no meaning for Score");
  }
  return CheckItems(plan.batch->size(), [&](int i) {
    if (plan.selectors[i].mass() > 0) return Invalid("selection.mass has no meaning for Score");
    return plan.selectors[i].dense() ? Invalid("selection is dense, which has no scores")
                                     : absl::OkStatus();
  });
}

}  // namespace

Querier::Querier(QueryPlan plan, Reply reply, const CallOptions& call)
    : plan_(std::move(plan)), call_(&call) {
  if (auto* const* result = std::get_if<v1::AttentionResult*>(&reply)) {
    result_ = *result;
  } else {
    scores_ = std::get<v1::ScoreResponse*>(reply);
  }
}

absl::StatusOr<Querier> Querier::Create(QueryPlan plan, Reply reply, const CallOptions& call,
                                        const Launch& launch, int64_t reply_limit_bytes) {
  Querier querier(std::move(plan), reply, call);
  const QueryPlan& p = querier.plan_;
  if (querier.scores_ != nullptr) WINNOW_RETURN_IF_ERROR(CheckScoreOptions(p));
  int widest = 0;
  int longest = 0;
  WINNOW_RETURN_IF_ERROR(CheckItems(p.batch->size(), [&](int i) {
    for (int token = 0; token < p.batch->items[i].tokens; ++token) {
      const Pick pick = p.selectors[i].PickFor(p.View(p.batch->items[i], token));
      widest = std::max(widest, pick.count);
      longest = std::max(longest, pick.blocks.end);
      if (const Launch::Need need = querier.NeedOf(pick); !launch.CouldFit(need)) {
        return absl::ResourceExhaustedError(absl::StrFormat(
            "one query token needs %d bytes in, %d out and %d of scratch, and gets at most 1/8, "
            "1/8 and 3/4 of the server's --workspace",
            need.inputs, need.outputs, need.scratch));
      }
    }
    return absl::OkStatus();
  }));
  WINNOW_RETURN_IF_ERROR(querier.result_ != nullptr
                             ? querier.AllocateResult(widest, reply_limit_bytes)
                             : querier.AllocateScores(longest, reply_limit_bytes));
  return querier;
}

bool Querier::IsScored(const Pick& pick) const {
  return scores_ != nullptr ? pick.blocks.size() > 0 : !plan_.named && !pick.exact();
}

Launch::Need Querier::NeedOf(const Pick& pick) const {
  const Geometry& g = geometry();
  Launch::Need need = {.inputs = plan_.q_bytes() + plan_.q_heads * kWord + kPadding,
                       .outputs = plan_.output_bytes() + plan_.q_heads * kWord + kPadding};
  if (plan_.named) need.inputs += plan_.named->input_bytes();
  if (on_host()) {
    need.outputs += g.kv_heads * kWord;
    // An exact query has a list only if its blocks can all be hot.
    if (pick.count <= plan_.batch->layout().hot_blocks) {
      need.scratch = kPadding + g.kv_heads * pick.count * (kWord + int64_t{sizeof(Address)});
    }
  }
  if (IsScored(pick)) {
    const int64_t list_entries = int64_t{g.kv_heads} * pick.count;
    const int64_t score_bytes = kWord * g.kv_heads * pick.blocks.size();
    const Scoring scoring = {.blocks = pick.blocks};
    need.scratch = kPadding + plan_.q_heads * kWord * (scoring.padded_blocks() + 1) +
                   scoring.notes_bytes(g.kv_heads, plan_.q_heads / g.kv_heads) + score_bytes +
                   list_entries * (kWord + int64_t{sizeof(Address)});
    need.outputs +=
        scores_ != nullptr ? score_bytes : (list_entries + plan_.q_heads + g.kv_heads) * kWord;
  }
  return need;
}

int64_t Querier::BytesRead(const Pick& pick) const {
  const Geometry& g = geometry();
  const int64_t scored = pick.exact() ? 0 : int64_t{pick.candidates.size()} * g.block_size;
  return KvBytes(g, pick) + g.kv_heads * scored * g.span_bytes() / kSpanTokens;
}

const Batch::Item* Querier::Seek(Cursor& cursor) const {
  for (; cursor.item < plan_.batch->size(); cursor = {cursor.item + 1, 0}) {
    const Batch::Item& item = plan_.batch->items[cursor.item];
    if (cursor.token < item.tokens) return &item;
  }
  return nullptr;
}

int64_t Querier::Admit(Launch& launch) const {
  const int tokens_per_pass = CeilDiv(kColumnsPerPass, plan_.q_heads / geometry().kv_heads);
  Launch::Need need = {.entries = 0};
  for (Cursor at = next_; const Batch::Item* item = Seek(at); ++at.token) {
    const Pick pick = plan_.selectors[at.item].PickFor(plan_.View(*item, at.token));
    const bool dense = pick.exact() && !plan_.named;
    const bool rides = dense && need.entries > 0 && at.token % tokens_per_pass > 0;
    const bool allowed = launch.allowance > Launch::kTransferCost * (need.inputs + need.outputs);
    const Launch::Need more = need + NeedOf(pick);
    if (!(allowed || rides) || !launch.Fits(more)) break;
    need = more;
    if (rides) continue;
    launch.allowance -= (dense ? 2 : 1) * BytesRead(pick);
    if (on_host()) launch.allowance -= Launch::kTransferCost * KvBytes(geometry(), pick);
  }
  return need.entries;
}

bool Querier::Stage(Launch& launch) {
  const int64_t count = Admit(launch);
  if (count == 0) return Seek(next_) == nullptr;
  const int64_t first = Seek(next_)->first_row + next_.token;
  const int64_t q_bytes = plan_.q_bytes();
  const int64_t output_bytes = plan_.output_bytes();
  const int64_t heads = plan_.q_heads;

  Query common = {.q = launch.Input(plan_.q + first * q_bytes, count * q_bytes, call_->region),
                  .scale = plan_.scale,
                  .soft_cap = static_cast<float>(plan_.options->soft_cap())};
  if (const std::string& sinks = plan_.options->sink_logits().data(); !sinks.empty()) {
    common.sink_logits = reinterpret_cast<float*>(launch.Input(sinks.data(), std::ssize(sinks)));
  }
  if (result_ != nullptr) {
    common.output =
        launch.Output({output_ + first * output_bytes, count * output_bytes}, call_->region);
    common.lse = reinterpret_cast<float*>(launch.Output(
        {&Elements<float>(*result_->mutable_lse())[first * heads], count * heads * kWord}));
  }

  for (int64_t i = 0; i < count; ++i, ++next_.token) {
    const Batch::Item& item = *Seek(next_);
    if (i == 0 || next_.token == 0) common.item = static_cast<int>(launch.queries.size());
    Query query = common;
    query.q += i * q_bytes;
    query.pages = item.layer->kv().array();
    query.representation_pages = item.layer->representations().array();
    query.view = plan_.View(item, next_.token);
    const Pick pick = plan_.selectors[next_.item].PickFor(query.view);
    if (IsScored(pick)) query.scoring = StageScoring(pick, first + i, launch);
    if (result_ != nullptr) {
      query.output += i * output_bytes;
      query.lse += i * heads;
      StageReads(pick, first + i, query, launch);
    }
    launch.queries.push_back(query);
  }
  return Seek(next_) == nullptr;
}

Scoring Querier::StageScoring(const Pick& pick, int64_t row, Launch& launch) {
  const int64_t kv_heads = geometry().kv_heads;
  const int64_t row_bytes = kWord * pick.blocks.size();
  Address scores = nullptr;
  if (scores_ == nullptr) {
    scores = launch.Scratch(kv_heads * row_bytes);
  } else {
    const int64_t stride = scores_->scores().shape(2);
    float* to = &Elements<float>(*scores_->mutable_scores())[row * kv_heads * stride];
    scores = launch.Output({to + pick.blocks.begin, row_bytes, kv_heads, kWord * stride});
    Elements<int>(*scores_->mutable_counts())[row] = pick.count;
  }
  Scoring scoring = {.scores = reinterpret_cast<float*>(scores),
                     .blocks = pick.blocks,
                     .candidates = pick.candidates,
                     .shared = plan_.selectors[next_.item].shared()};
  scoring.masses =
      reinterpret_cast<float*>(launch.Scratch(plan_.q_heads * kWord * scoring.padded_blocks()));
  scoring.notes = launch.Scratch(scoring.notes_bytes(kv_heads, plan_.q_heads / kv_heads));
  return scoring;
}

void Querier::StageReads(const Pick& pick, int64_t row, Query& query, Launch& launch) {
  const Geometry& g = geometry();
  const int64_t kv_heads = g.kv_heads;
  dense_bytes_ += kv_heads * query.view.size() * g.token_bytes();
  if (plan_.named) {
    const Layer& layer = *plan_.batch->items[next_.item].layer;
    query.list = plan_.named->Stage(layer, row, query.view, launch, bytes_read_);
    if (on_host()) bytes_in_place_ = bytes_read_;
    return;
  }
  bytes_read_ += BytesRead(pick);
  const bool hot = UsesHotBlocks(plan_.batch->items[next_.item], pick);
  if (hot) StageFetch(pick, row, query, launch);
  if (on_host() && !hot) bytes_in_place_ += KvBytes(g, pick);

  const int64_t stride = result_->has_blocks() ? result_->blocks().shape(2) : 0;
  int* reported =
      stride > 0 ? &Elements<int>(*result_->mutable_blocks())[row * kv_heads * stride] : nullptr;
  if (pick.exact()) {
    for (int64_t head = 0; reported != nullptr && head < kv_heads; ++head) {
      std::iota(reported + head * stride, reported + head * stride + pick.count, pick.blocks.begin);
    }
    if (!hot) return;
    reported = nullptr;
  }
  Address indices = reported == nullptr
                        ? launch.Scratch(kv_heads * pick.count * kWord)
                        : launch.Output({reported, pick.count * kWord, kv_heads, stride * kWord});
  Address addresses = launch.Scratch(kv_heads * pick.count * int64_t{sizeof(Address)});
  query.list = {reinterpret_cast<int*>(indices), reinterpret_cast<Address*>(addresses), pick.count,
                g.block_size};
  if (!pick.exact()) query.weighing = StageWeighing(row, launch);
}

// Several tokens of one item would compete for the slots, and a long dense query flush them.
bool Querier::UsesHotBlocks(const Batch::Item& item, const Pick& pick) const {
  const int slots = item.layer->hot().slots();
  return slots > 0 && item.tokens == 1 && pick.count > 0 && (!pick.exact() || pick.count <= slots);
}

void Querier::StageFetch(const Pick& pick, int64_t row, Query& query, Launch& launch) {
  const int kv_heads = geometry().kv_heads;
  Layer& layer = *plan_.batch->items[next_.item].layer;
  query.hot = layer.hot().Use(geometry(), layer.length());
  query.hot.misses =
      reinterpret_cast<int*>(launch.Output({&misses_[row * kv_heads], kWord * kv_heads}));
  hot_lookups_ += int64_t{kv_heads} * pick.count;
  hot_rows_.push_back(row);
}

Weighing Querier::StageWeighing(int64_t row, Launch& launch) {
  const int kv_heads = geometry().kv_heads;
  const int64_t bytes = kWord * plan_.q_heads;
  Weighing weighing = {.enough = plan_.selectors[next_.item].mass()};
  if (weighing.enough > 0) {
    weighing.dropped =
        reinterpret_cast<int*>(launch.Output({&dropped_[row * kv_heads], kWord * kv_heads}));
  }
  if (result_->has_mass()) {
    weighing.skipped = reinterpret_cast<float*>(
        launch.Output({&Elements(*result_->mutable_mass())[row * bytes], bytes}));
  } else if (weighing.enough > 0) {
    weighing.skipped = reinterpret_cast<float*>(launch.Scratch(bytes));
  }
  return weighing;
}

}  // namespace winnow
