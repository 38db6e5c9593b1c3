#include "server/engine/attention.h"

#include <optional>

#include "server/engine/querier.h"
#include "server/engine/writer.h"

namespace winnow {
namespace {

// Writes if the request has a k, and then runs queries if it has a q.
template <typename Request>
class BatchJob final : public Job {
 public:
  static constexpr bool kWrites = requires(Request request) { request.k(); };
  static constexpr bool kQueries = requires(Request request) { request.q(); };

  explicit BatchJob(const Request& request, Querier::Reply reply = {})
      : request_(request), reply_(reply) {}

  absl::Status Start(State& state, const Launch& launch) override {
    WINNOW_ASSIGN_OR_RETURN(batch_, Batch::Resolve(state, request_.cache(), request_.items()));
    WINNOW_RETURN_IF_ERROR(CheckItems(batch_.size(), [&](int i) {
      const v1::Item& item = request_.items(i);
      if (!kQueries && item.has_selection()) return Invalid("selection needs queries");
      if (!kWrites && (item.position() != 0 || item.serial() != 0)) {
        return Invalid("position and serial are for writes; queries are placed by positions");
      }
      return absl::OkStatus();
    }));
    if constexpr (kWrites) {
      const v1::Tensor* v = request_.has_v() ? &request_.v() : nullptr;
      WINNOW_ASSIGN_OR_RETURN(writer_, Writer::Create(batch_, request_.k(), v));
    }
    if constexpr (kQueries) {
      WINNOW_ASSIGN_OR_RETURN(
          QueryPlan plan, QueryPlan::Create(batch_, request_.q(), request_.options(), positions()));
      WINNOW_ASSIGN_OR_RETURN(querier_, Querier::Create(std::move(plan), reply_, launch,
                                                        state.options.max_request_bytes));
    }
    return writer_ ? writer_->Commit(state.arena) : absl::OkStatus();
  }

  bool Stage(Launch& launch) override {
    return launch.Join(batch_.geometry(), querier_ ? querier_->q_heads() : 0) &&
           (!writer_ || writer_->Stage(launch)) && (!querier_ || querier_->Stage(launch));
  }

  void Finish(State& state, Seconds compute) override {
    const Clock::time_point now = state.options.now();
    for (const Batch::Item& item : batch_.items) {
      item.sequence->last_use = now;
      if (!kWrites || item.tokens == 0) continue;
      // A step may be retried, so what its first query sees has to stay until the next write.
      item.layer->Slide(batch_.layout(), kQueries ? item.length - item.tokens + 1 : item.length);
    }
    if (querier_) querier_->Finish(state, compute);
  }

 private:
  const Positions& positions() const {
    if constexpr (kWrites) {
      return v1::AttendRequest::default_instance().positions();
    } else {
      return request_.positions();
    }
  }

  const Request& request_;
  Querier::Reply reply_;
  Batch batch_;
  std::optional<Writer> writer_;
  std::optional<Querier> querier_;
};

}  // namespace

std::unique_ptr<Job> Append(const v1::AppendRequest& request, v1::AppendResponse& /*response*/) {
  return std::make_unique<BatchJob<v1::AppendRequest>>(request);
}

std::unique_ptr<Job> Attend(const v1::AttendRequest& request, v1::AttendResponse& response) {
  return std::make_unique<BatchJob<v1::AttendRequest>>(request, response.mutable_result());
}

std::unique_ptr<Job> Step(const v1::StepRequest& request, v1::StepResponse& response) {
  return std::make_unique<BatchJob<v1::StepRequest>>(request, response.mutable_result());
}

std::unique_ptr<Job> Score(const v1::ScoreRequest& request, v1::ScoreResponse& response) {
  return std::make_unique<BatchJob<v1::ScoreRequest>>(request, &response);
}

}  // namespace winnow
