#pragma once

#include <variant>

#include "kernels/selection/scored_query.h"
#include "kernels/selection/traffic.h"
#include "server/engine/attention/query_plan.h"
#include "server/engine/scheduling/launch.h"
#include "winnow/results.h"

namespace winnow {

// The half of a request that runs queries, and fills the reply.
class QueryStager {
 public:
  // Attend and Step want the first, Score the second.
  using Reply = std::variant<AttentionResult*, Scores*>;

  // Sizes the reply, having checked that it and each query are within the limits.
  static absl::StatusOr<QueryStager> Create(QueryPlan plan, Reply reply, const CallOptions& call,
                                            const Launch& launch);

  const QueryPlan& plan() const { return plan_; }
  // Of all its queries, as in Launch::allowance.
  int64_t cost() const { return cost_; }

  // As in Job.
  bool Stage(Launch& launch);
  // After its last launch. The second tells the metrics and the audits.
  void CompleteReply(Seconds compute);
  void Account(State& state, Tenant& tenant);
  // For rows that are no item's: zero if they are padding, and otherwise NaN.
  void FillUnread(Range rows, bool padding);

 private:
  static constexpr int64_t kWord = 4;  // A float or an int.

  // A query token's place in the request.
  struct Cursor {
    int item = 0;
    int token = 0;
  };

  QueryStager(QueryPlan plan, Reply reply, const CallOptions& call);

  const Geometry& geometry() const { return plan_.batch->geometry(); }
  bool on_host() const { return plan_.batch->layout().hot_tokens > 0; }
  Pick PickAt(Cursor at) const {
    const Range view = plan_.View(plan_.batch->items[at.item], at.token);
    return plan_.selectors[at.item].PickFor(geometry(), view);
  }
  bool IsScored(const Pick& pick) const {
    return scores_ != nullptr || (!plan_.named && !pick.exact());
  }
  // One block more, since a window's later tokens in the same run may see that many.
  int64_t ScoringBytes(const Pick& pick) const {
    const int kv_heads = geometry().kv_heads;
    const int blocks = pick.stripes > 0 ? 0 : pick.entries.size() + 1;
    return ScoringScratch::TokenBytes(kv_heads, plan_.q_heads / kv_heads, blocks);
  }
  int64_t BarCount(const Pick& pick) const { return int64_t{pick.stripes} * plan_.q_heads; }
  // In sparse prefill, the positions from there to the end of the band, which all go into one
  // launch. Otherwise none.
  Range BandFrom(Cursor at) const;
  // Of a token, and of the band that begins with it if there is one.
  Launch::Need NeedOf(const Pick& pick, Range band) const;
  // Exact queries of one item share a pass over the keys. This is for how many tokens, and what the
  // first of those costs.
  int TokensPerPass(const Launch& launch) const;
  int64_t CostOf(const Pick& pick, const Launch& launch) const;
  bool IsDense(const Pick& pick) const { return pick.exact() && !plan_.named; }
  absl::Status AllocateResult(int widest);
  absl::Status AllocateScores(int longest);

  // Moves on to the first token from there, and returns its item, or null after the last.
  const Batch::Item* Seek(Cursor& cursor) const;
  int64_t RowOf(Cursor at) const { return plan_.batch->items[at.item].first_row + at.token; }
  // How many of the next tokens the launch takes, in consecutive rows from `first`. It spends the
  // allowance for what they read, and stages their channel scales.
  int64_t Admit(int64_t first, Launch& launch);
  void StageRows(int64_t first, int64_t count, Launch& launch);
  // Takes up to `most` of the next tokens: as many as one descriptor can stand for.
  Descriptor TakeTokens(int64_t most);
  // These add to tokens that begin at `row` of the request.
  void StageScores(int64_t row, StagedTokens& tokens, Launch& launch);
  void StageReads(const Batch::Item& item, int64_t row, StagedTokens& tokens, Launch& launch);
  void StageFetch(Layer& layer, const Pick& pick, int64_t row, StagedTokens& tokens,
                  Launch& launch);
  void StageBars(const Pick& pick, int64_t row, StagedTokens& tokens, Launch& launch);
  void StageBands(StagedTokens& tokens, Launch& launch);
  void StageWeighing(int64_t row, StagedTokens& tokens, Launch& launch);
  // Puts the reply's list of an exact query in its row.
  void ReportAll(const Pick& pick, int64_t row) const;
  void CompleteMass();
  void CountSkippedBands();
  void CountFetches(int64_t dropped);

  QueryPlan plan_;
  // One of these is null.
  AttentionResult* result_ = nullptr;
  Scores* scores_ = nullptr;

  const CallOptions* call_;
  std::byte* output_ = nullptr;
  Tensor* lists_ = nullptr;  // The reply's blocks or tokens, if it has either.

  int64_t cost_ = 0;
  Cursor next_;
  std::vector<ChannelScales> scales_;  // Per item, in the launch that is being filled.
  int64_t bytes_read_ = 0;
  int64_t dense_bytes_ = 0;
  ReadBytes sparse_;  // The part of those two that is of queries with a budget.

  // For a cache in host memory.
  int64_t bytes_in_place_ = 0;
  int64_t hot_lookups_ = 0;  // These two are in tokens.
  int64_t hot_misses_ = 0;
  struct Fetch {
    int64_t row;
    std::vector<int> misses;  // As in HotTokens.
  };
  std::vector<Fetch> fetches_;

  std::vector<int> dropped_;  // [tokens, kv_heads]: blocks that a selection's mass saved.

  // Some tokens of sparse prefill.
  struct Prefilled {
    Range positions;
    std::vector<int> skipped;  // As in BandLists.
  };
  std::vector<Prefilled> prefilled_;

  // For return_mass: those of some rows that sample.
  struct Bars {
    int64_t row;
    int stripes;
    std::vector<HeadBar> values;  // As in Draws.
  };
  std::vector<Bars> bars_;
};

}  // namespace winnow
