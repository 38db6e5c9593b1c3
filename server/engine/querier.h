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
  static absl::StatusOr<Querier> Create(QueryPlan plan, Reply reply, const CallOptions& call,
                                        const Launch& launch, int64_t reply_limit_bytes);

  int q_heads() const { return plan_.q_heads; }

  // As in Job.
  bool Stage(Launch& launch);
  void Finish(State& state, Seconds compute);

 private:
  // A query token's place in the request.
  struct Cursor {
    int item = 0;
    int token = 0;
  };

  Querier(QueryPlan plan, Reply reply, const CallOptions& call);

  const Geometry& geometry() const { return plan_.batch->geometry(); }
  bool on_host() const { return plan_.batch->layout().hot_blocks > 0; }
  bool IsScored(const Pick& pick) const;
  Launch::Need NeedOf(const Pick& pick) const;
  // What the device reads for it, apart from the launch's inputs.
  int64_t BytesRead(const Pick& pick) const;
  absl::Status AllocateResult(int widest, int64_t limit_bytes);
  absl::Status AllocateScores(int longest, int64_t limit_bytes);

  // Moves on to the first token from there, and returns its item, or null after the last.
  const Batch::Item* Seek(Cursor& cursor) const;
  // How many of the next tokens the launch takes. It spends the allowance for what they read.
  int64_t Admit(Launch& launch) const;
  Scoring StageScoring(const Pick& pick, int64_t row, Launch& launch);
  void StageReads(const Pick& pick, int64_t row, Query& query, Launch& launch);
  // Whether the item's next query goes through its layer's hot blocks.
  bool UsesHotBlocks(const Batch::Item& item, const Pick& pick) const;
  void ReportFetches(Observer& observer, int64_t dropped);
  void StageFetch(const Pick& pick, int64_t row, Query& query, Launch& launch);
  Weighing StageWeighing(int64_t row, Launch& launch);

  QueryPlan plan_;
  // One of these is null.
  v1::AttentionResult* result_ = nullptr;
  v1::ScoreResponse* scores_ = nullptr;

  const CallOptions* call_;
  std::byte* output_ = nullptr;

  Cursor next_;
  int64_t bytes_read_ = 0;
  int64_t dense_bytes_ = 0;

  // For a cache in host memory.
  int64_t bytes_in_place_ = 0;
  int64_t hot_lookups_ = 0;
  std::vector<int64_t> hot_rows_;
  std::vector<int> misses_;  // [tokens, kv_heads]

  std::vector<int> dropped_;  // [tokens, kv_heads]: blocks that a selection's mass saved.
};

}  // namespace winnow
