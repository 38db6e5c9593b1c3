#pragma once

#include <variant>

#include "server/engine/launch.h"
#include "server/engine/query_plan.h"

namespace winnow {

// The half of a request that runs queries, a token at a time, and fills the reply.
class Querier {
 public:
  // Attend and Step want the first, Score the second.
  using Reply = std::variant<v1::AttentionResult*, v1::ScoreResponse*>;

  // Sizes the reply, having checked that it and each query are within the limits.
  static absl::StatusOr<Querier> Create(QueryPlan plan, Reply reply, const Launch& launch,
                                        int64_t reply_limit_bytes);

  int q_heads() const { return plan_.q_heads; }

  // As in Job.
  bool Stage(Launch& launch);
  void Finish(State& state, Seconds compute);

 private:
  Querier(QueryPlan plan, Reply reply);

  const Geometry& geometry() const { return plan_.batch->geometry(); }
  bool IsScored(const Pick& pick) const;
  Launch::Need NeedOf(const Pick& pick) const;
  absl::Status AllocateResult(int widest, int64_t limit_bytes);
  absl::Status AllocateScores(int longest, int64_t limit_bytes);

  Scoring StageScoring(const Pick& pick, int64_t row, Launch& launch);
  void StageAttention(const Pick& pick, int64_t row, Query& query, Launch& launch);
  Weighing StageWeighing(int64_t row, Launch& launch);

  QueryPlan plan_;
  // One of these is null.
  v1::AttentionResult* result_ = nullptr;
  v1::ScoreResponse* scores_ = nullptr;

  int item_ = 0;
  int token_ = 0;
  int64_t bytes_read_ = 0;
  int64_t dense_bytes_ = 0;
  std::vector<int> dropped_;  // [tokens, kv_heads]: blocks that a selection's mass saved.
};

}  // namespace winnow
