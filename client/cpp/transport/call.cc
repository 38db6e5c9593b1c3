#include "transport/call.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_format.h"
#include "winnow/status.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

// Whether it changes something that the caller holds already.
bool IsWrite(const v1::SessionRequest& request) {
  using enum v1::SessionRequest::BodyCase;
  constexpr std::array kWrites = {kAppend,           kStep,         kTruncateSequences,
                                  kReserveSequences, kStepPages,    kCopyPages,
                                  kWriteMatrix,      kBlockReplace, kPrune};
  return std::ranges::count(kWrites, request.body_case()) > 0;
}

// Whether the server had no room for a request, and so did not look at its items.
bool WasTurnedAway(const absl::Status& status) {
  return absl::IsResourceExhausted(status) && ItemsAtFault(status).empty();
}

}  // namespace

Call::Call(std::shared_ptr<Connection> connection, Effort effort)
    : connection_(std::move(connection)), effort_(effort) {}

Call::Call(std::shared_ptr<Connection> connection, v1::SessionRequest message, Effort effort)
    : Call(std::move(connection), effort) {
  request = std::move(message);
  Start();
}

Call::~Call() {
  if (!CheckNotForked().ok()) std::ignore = session_.release();
}

void Call::Start() {
  const double micros = waiter_.emplace(*connection_, effort_).timeout().count() * 1e6;
  request.set_id(connection_->NextId());
  request.set_timeout_micros(static_cast<uint64_t>(std::min(micros, 1e18)));
  if (own_session != nullptr) session_ = std::move(*own_session);
  sent_ = session_ != nullptr ? waiter_->Check() : Open(Clock::time_point::max());
  if (!bulk.in_parts()) {
    used_ = bulk.Place(sent_.ok() ? session_->region() : std::span<std::byte>(), request);
  }
  if (sent_.ok()) sent_ = Send();
  // A retry would need the caller's tensors again.
  if (bulk.in_parts()) Wait().IgnoreError();
}

bool Call::Answered() {
  if (ended_ || !CheckNotForked().ok()) return true;
  absl::MutexLock lock(&mutex_);
  return ended_ || (!driven_ && (!sent_.ok() || session_->Readable()));
}

absl::Status Call::Wait() {
  WINNOW_RETURN_IF_ERROR(CheckNotForked());
  if (absl::MutexLock lock(&mutex_); ended_ || std::exchange(driven_, true)) {
    if (ended_) return absl::OkStatus();
    return Waiter(*connection_).Await(mutex_, absl::Condition(this, &Call::ended));
  }
  absl::StatusOr<v1::SessionResponse> outcome = ReceiveOrRetry();
  if (outcome.ok() && on_success) on_success(request);
  session_ = nullptr;
  chunks_.reset();
  request.Clear();
  absl::MutexLock lock(&mutex_);
  outcome_ = std::move(outcome);
  ended_ = true;
  return absl::IsCancelled(outcome_.status()) ? outcome_.status() : absl::OkStatus();
}

absl::StatusOr<v1::SessionResponse> Call::Take() {
  if (absl::Status waited = Wait(); !waited.ok() && (!ended_ || !CheckNotForked().ok())) {
    return waited;
  }
  absl::MutexLock lock(&mutex_);
  taken_ = true;
  if (!outcome_.ok()) return outcome_.status();
  return std::exchange(outcome_, absl::FailedPreconditionError("the result was already taken"));
}

absl::Status Call::untaken_error() {
  absl::MutexLock lock(&mutex_);
  return ended_ && !taken_ ? outcome_.status() : absl::OkStatus();
}

absl::StatusOr<v1::SessionResponse> Call::ReceiveOrRetry() {
  const ClientOptions& options = connection_->options();
  const Waiter::Seconds retry_for =
      effort_ <= Effort::kUninterrupted ? options.retry_for : Waiter::Seconds(0);
  bool may_have_landed = false;
  for (std::optional<Clock::time_point> first_failure;;) {
    v1::SessionResponse response;
    const absl::Status received = sent_.ok() ? Receive(response) : sent_;
    absl::Status status =
        received.ok() && response.has_error() ? wire::FromError(response.error()) : received;
    // Such a refusal of a repeat does not say what became of the earlier try.
    const bool unsettled = may_have_landed && WasTurnedAway(status);
    if (received.ok() && !unsettled) {
      if (own_session != nullptr && !first_failure) {
        *own_session = std::move(session_);
      } else {
        connection_->Return(effort_, std::move(session_));
      }
      connection_->lost = false;
      connection_->draining = response.draining();
      if (!status.ok()) return status;
      return response;
    }
    if (!absl::IsUnavailable(status) && !unsettled) return status;
    may_have_landed |= session_ != nullptr && IsWrite(request);
    if (session_ != nullptr) bulk.Reclaim(std::exchange(session_, {})->region(), request);
    used_ = 0;

    // The other sessions have broken too. The first retry is free, since this one may have been
    // dead for a long time.
    connection_->DropIdleSessions();
    if (!first_failure) {
      first_failure = Clock::now();
    } else if (Clock::now() - *first_failure < retry_for) {
      WINNOW_RETURN_IF_ERROR(waiter_->Pause());
    } else if (unsettled) {
      return absl::UnavailableError(absl::StrFormat(
          "a write may have taken effect: its reply was lost, and %s has no room to repeat it: %s",
          connection_->address(), status.message()));
    } else {
      connection_->lost = true;
      return WithPayload(
          absl::UnavailableError(absl::StrFormat("cannot reach a Winnow server at %s: %s",
                                                 connection_->address(), status.message())),
          kNodeLostPayload);
    }
    const auto left =
        std::clamp<Waiter::Seconds>(retry_for - (Clock::now() - *first_failure),
                                    options.keepalive * kSilenceBeforePing, options.keepalive);
    sent_ = Open(Clock::now() + std::chrono::duration_cast<Clock::duration>(left));
    if (sent_.ok()) sent_ = Send();
  }
}

absl::Status Call::Open(Clock::time_point until) {
  WINNOW_RETURN_IF_ERROR(waiter_->Check());
  const auto patience = [&] {
    return Clock::now() < until ? waiter_->Check() : absl::UnavailableError("it does not answer");
  };
  WINNOW_ASSIGN_OR_RETURN(session_, connection_->Take(effort_, patience));
  return absl::OkStatus();
}

absl::Status Call::Send() {
  if (!chunks_ || chunks_->size() == 0) chunks_.emplace(request);
  request.set_parts(bulk.PartsOn(*session_));
  request.set_chunks(chunks_->size());
  WINNOW_RETURN_IF_ERROR(session_->Send(request, used_, patience_));
  if (request.parts() > 0) return bulk.SendParts(*session_, patience_);
  v1::SessionRequest next;
  for (size_t i = 0; i < chunks_->size(); ++i) {
    WINNOW_RETURN_IF_ERROR(patience_());
    chunks_->Fill(i, *next.mutable_chunk());
    WINNOW_RETURN_IF_ERROR(session_->Send(next, 0, patience_));
  }
  return absl::OkStatus();
}

absl::Status Call::Receive(v1::SessionResponse& response) {
  WINNOW_RETURN_IF_ERROR(session_->Receive(response, patience_));
  v1::SessionResponse next;
  for (uint64_t i = 0; i < response.chunks(); ++i) {
    WINNOW_RETURN_IF_ERROR(patience_());
    WINNOW_RETURN_IF_ERROR(session_->Receive(next, patience_));
    WINNOW_RETURN_IF_ERROR(
        wire::AttachChunk(next.chunk(), response, [](int64_t) { return absl::OkStatus(); }));
  }
  return bulk.TakeOutput(session_->region(), response);
}

}  // namespace winnow::client
