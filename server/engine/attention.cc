#include "server/engine/attention.h"

#include <algorithm>
#include <optional>

#include "server/engine/querier.h"
#include "server/engine/writer.h"

namespace winnow {
namespace {

// Decoding, also speculative, has no more tokens per sequence than this.
constexpr int kMostDecodeTokens = 16;

// Writes if the request has a k, and then runs queries if it has a q.
template <typename Request>
class BatchJob final : public Job {
 public:
  static constexpr bool kWrites = requires(Request request) { request.k(); };
  static constexpr bool kQueries = requires(Request request) { request.q(); };

  BatchJob(const Request& request, const CallOptions& call, Querier::Reply reply = {})
      : request_(request), call_(call), reply_(reply) {}

  bool lengthy() const override {
    return std::ranges::any_of(
        request_.items(), [](const v1::Item& item) { return item.tokens() > kMostDecodeTokens; });
  }

  absl::Status Start(State& state, const Launch& launch) override {
    using enum Batch::Use;
    constexpr Batch::Use kUse = !kWrites ? kRead : kQueries ? kStep : kAppend;
    WINNOW_ASSIGN_OR_RETURN(batch_,
                            Batch::Resolve(state, kUse, request_.cache(), request_.items()));
    if constexpr (kWrites) {
      const v1::Tensor* v = request_.has_v() ? &request_.v() : nullptr;
      WINNOW_ASSIGN_OR_RETURN(writer_, Writer::Create(batch_, request_.k(), v));
      rows_.end = batch_.tokens;
      WINNOW_ASSIGN_OR_RETURN(rows_.k, Locate(request_.k(), "k", call_.region));
      if (v != nullptr) {
        WINNOW_ASSIGN_OR_RETURN(rows_.v, Locate(*v, "v", call_.region));
      }
    }
    if constexpr (kQueries) {
      WINNOW_ASSIGN_OR_RETURN(
          QueryPlan plan,
          QueryPlan::Create(batch_, request_.q(), request_.options(), positions(), call_.region));
      WINNOW_ASSIGN_OR_RETURN(querier_, Querier::Create(std::move(plan), reply_, call_, launch,
                                                        state.options.max_request_bytes));
    }
    if constexpr (kWrites) {
      WINNOW_RETURN_IF_ERROR(writer_->TakePages());
      writer_->Record();
    }
    return absl::OkStatus();
  }

  bool Stage(Launch& launch) override {
    return launch.Join(batch_.geometry(), querier_ ? querier_->q_heads() : 0) &&
           (!writer_ || writer_->Stage(launch, rows_, call_.region)) &&
           (!querier_ || querier_->Stage(launch));
  }

  void Finish(State& state, Seconds compute) override {
    batch_.Finish(state.options.now());
    state.options.observer->OnBatch(batch_.size());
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
  const CallOptions& call_;
  Querier::Reply reply_;
  Batch batch_;
  Writer::Rows rows_;
  std::optional<Writer> writer_;
  std::optional<Querier> querier_;
};

}  // namespace

std::unique_ptr<Job> Append(const v1::AppendRequest& request, v1::AppendResponse& /*response*/,
                            const CallOptions& call) {
  return std::make_unique<BatchJob<v1::AppendRequest>>(request, call);
}

std::unique_ptr<Job> Attend(const v1::AttendRequest& request, v1::AttendResponse& response,
                            const CallOptions& call) {
  return std::make_unique<BatchJob<v1::AttendRequest>>(request, call, response.mutable_result());
}

std::unique_ptr<Job> Step(const v1::StepRequest& request, v1::StepResponse& response,
                          const CallOptions& call) {
  return std::make_unique<BatchJob<v1::StepRequest>>(request, call, response.mutable_result());
}

std::unique_ptr<Job> Score(const v1::ScoreRequest& request, v1::ScoreResponse& response,
                           const CallOptions& call) {
  return std::make_unique<BatchJob<v1::ScoreRequest>>(request, call, &response);
}

}  // namespace winnow
