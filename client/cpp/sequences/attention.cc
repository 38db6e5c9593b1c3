// Cache's calls on batches.
#include "sequences/attention_call.h"
#include "transport/convert.h"
#include "winnow/client.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

using client::AttentionCall;
using client::IfSet;

absl::StatusOr<AttentionResult> TakeResult(const AttentionCall& call) {
  WINNOW_ASSIGN_OR_RETURN(auto reply, call.Take());
  return client::Take(reply.has_step() ? *reply.mutable_step()->mutable_result()
                                       : *reply.mutable_attend()->mutable_result());
}

}  // namespace

absl::Status Cache::Append(std::span<const Item> items, const TensorView& k,
                           const std::optional<TensorView>& v) const {
  return AttentionCall(*fleet_, *this, AttentionCall::Kind::kAppend, items, {nullptr, &k, IfSet(v)},
                       false)
      .Take()
      .status();
}

AppendFuture Cache::AppendAsync(std::span<const Item> items, const TensorView& k,
                                const std::optional<TensorView>& v) const {
  return AppendFuture(
      std::make_shared<AttentionCall>(*fleet_, *this, AttentionCall::Kind::kAppend, items,
                                      client::Arguments{nullptr, &k, IfSet(v)}, true));
}

absl::StatusOr<AttentionResult> Cache::Attend(std::span<const Item> items, const TensorView& q,
                                              const AttentionOptions& options) const {
  return TakeResult(
      {*fleet_, *this, AttentionCall::Kind::kAttend, items, {.q = &q, .options = &options}, false});
}

AttentionFuture Cache::AttendAsync(std::span<const Item> items, const TensorView& q,
                                   const AttentionOptions& options) const {
  return AttentionFuture(
      std::make_shared<AttentionCall>(*fleet_, *this, AttentionCall::Kind::kAttend, items,
                                      client::Arguments{.q = &q, .options = &options}, true));
}

absl::StatusOr<AttentionResult> Cache::Step(std::span<const Item> items, const TensorView& q,
                                            const TensorView& k, const std::optional<TensorView>& v,
                                            const AttentionOptions& options) const {
  return TakeResult(
      {*fleet_, *this, AttentionCall::Kind::kStep, items, {&q, &k, IfSet(v), &options}, false});
}

AttentionFuture Cache::StepAsync(std::span<const Item> items, const TensorView& q,
                                 const TensorView& k, const std::optional<TensorView>& v,
                                 const AttentionOptions& options) const {
  return AttentionFuture(
      std::make_shared<AttentionCall>(*fleet_, *this, AttentionCall::Kind::kStep, items,
                                      client::Arguments{&q, &k, IfSet(v), &options}, true));
}

absl::StatusOr<Scores> Cache::Score(std::span<const Item> items, const TensorView& q,
                                    const AttentionOptions& options) const {
  const AttentionCall call(*fleet_, *this, AttentionCall::Kind::kScore, items,
                           {.q = &q, .options = &options}, false);
  WINNOW_ASSIGN_OR_RETURN(auto reply, call.Take());
  return Scores{client::Take(*reply.mutable_score()->mutable_scores()),
                client::Take(*reply.mutable_score()->mutable_counts())};
}

template <typename Result>
bool Future<Result>::Ready() const {
  return call_->Answered();
}

template <typename Result>
absl::Status Future<Result>::Wait() const {
  return call_->Wait();
}

template <typename Result>
Result Future<Result>::Get() const {
  if constexpr (std::is_same_v<Result, absl::Status>) {
    return call_->Take().status();
  } else {
    return TakeResult(*call_);
  }
}

template class Future<absl::Status>;
template class Future<absl::StatusOr<AttentionResult>>;

}  // namespace winnow
