#include "server/engine/sequences/attention.h"

#include <algorithm>
#include <optional>

#include "server/engine/attention/query_stager.h"
#include "server/engine/sequences/sequence_writer.h"

namespace winnow {
namespace {

// Writes, runs queries, or does one and then the other.
class BatchJob final : public Job {
 public:
  BatchJob(SequenceBatch::Use use, const BatchRequest& request, const CallOptions& call,
           QueryStager::Reply reply = {}, bool unseen = false)
      : use_(use), request_(request), call_(call), reply_(reply), unseen_(unseen) {}

  bool lengthy() const override { return costly_ || request_.has_long_runs(); }

  absl::Status Start(State& state, Tenant& tenant, const Launch& launch) override {
    WINNOW_ASSIGN_OR_RETURN(batch_, SequenceBatch::Resolve(state, tenant, use_, request_));
    if (use_ != SequenceBatch::Use::kRead) {
      WINNOW_ASSIGN_OR_RETURN(writer_, SequenceWriter::Create(batch_, request_.k, request_.v));
      WINNOW_ASSIGN_OR_RETURN(rows_, RowWriter::AllRows(request_.k, request_.v, call_.region));
    }
    if (use_ != SequenceBatch::Use::kAppend) {
      const bool for_scores = std::holds_alternative<Scores*>(reply_);
      WINNOW_ASSIGN_OR_RETURN(QueryPlan plan,
                              QueryPlan::Create(batch_, request_, call_.region, for_scores));
      WINNOW_ASSIGN_OR_RETURN(queries_,
                              QueryStager::Create(std::move(plan), reply_, call_, launch));
      costly_ = queries_->cost() > state.options.launch_bytes();
    }
    if (writer_) WINNOW_RETURN_IF_ERROR(writer_->TakePages());
    if (!unseen_) LearnScales();
    return absl::OkStatus();
  }

  bool Stage(Launch& launch) override {
    return launch.Join(batch_.cache->pool, queries_ ? queries_->plan().q_heads : 0) &&
           (!writer_ || writer_->Stage(launch, rows_, call_.region)) &&
           (!queries_ || queries_->Stage(launch));
  }

  void Finish(State& state, Tenant& tenant, Seconds compute) override {
    if (writer_) writer_->Record();
    if (queries_) queries_->CompleteReply(compute);
    if (unseen_) return;
    batch_.Finish(state.options.now());
    state.options.observer->OnBatch(batch_.size());
    if (queries_) queries_->Account(state, tenant);
  }

  bool undoable() const override { return !writer_ || writer_->undoable(); }
  void Undo() override {
    if (writer_) writer_->Undo();
  }

 private:
  void LearnScales() const {
    for (const Batch::Item& item : batch_.items) {
      if (item.tokens == 0) continue;
      batch_.ScalesOf(item).Learn(batch_.geometry(), [&](ScaleLearner& learner) {
        if (writer_) {
          learner.SeeKeys(item.sequence.get(), {item.length - item.tokens, item.length},
                          rows_.k + item.first_row * writer_->k_bytes());
        }
        if (!queries_) return;
        const QueryPlan& plan = queries_->plan();
        learner.SeeQueries(item.tokens, plan.q_heads, plan.q + item.first_row * plan.q_bytes());
      });
    }
  }

  SequenceBatch::Use use_;
  const BatchRequest& request_;
  const CallOptions& call_;
  QueryStager::Reply reply_;
  bool unseen_;
  bool costly_ = false;
  SequenceBatch batch_;
  RowWriter::NewRows rows_;
  std::optional<SequenceWriter> writer_;
  std::optional<QueryStager> queries_;
};

}  // namespace

std::unique_ptr<Job> Append(const BatchRequest& request, const CallOptions& call) {
  return std::make_unique<BatchJob>(SequenceBatch::Use::kAppend, request, call);
}

std::unique_ptr<Job> Attend(const BatchRequest& request, AttentionResult& result,
                            const CallOptions& call) {
  return std::make_unique<BatchJob>(SequenceBatch::Use::kRead, request, call, &result);
}

std::unique_ptr<Job> AttendUnseen(const BatchRequest& request, AttentionResult& result,
                                  const CallOptions& call) {
  return std::make_unique<BatchJob>(SequenceBatch::Use::kRead, request, call, &result,
                                    /*unseen=*/true);
}

std::unique_ptr<Job> Step(const BatchRequest& request, AttentionResult& result,
                          const CallOptions& call) {
  return std::make_unique<BatchJob>(SequenceBatch::Use::kStep, request, call, &result);
}

std::unique_ptr<Job> Score(const BatchRequest& request, Scores& scores, const CallOptions& call) {
  return std::make_unique<BatchJob>(SequenceBatch::Use::kRead, request, call, &scores);
}

}  // namespace winnow
