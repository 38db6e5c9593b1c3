#include "call.h"

#include <limits>
#include <thread>

#include "absl/strings/str_format.h"
#include "winnow/status.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

constexpr std::chrono::duration<double> kMoment = std::chrono::seconds(2);

}  // namespace

Call::Call(Connection& connection, v1::SessionRequest& request, Effort effort)
    : connection_(connection),
      request_(request),
      effort_(effort),
      timeout_(effort == Effort::kQuick ? kMoment : connection.options().timeout) {
  const double micros = timeout_.count() * 1e6;
  request.set_id(connection.NextId());
  request.set_timeout_micros(static_cast<uint64_t>(std::min(micros, 1e18)));
}

void Call::Start(const Bulk& bulk) {
  bulk_ = bulk;
  sent_ = Open();
  if (!bulk.in_parts()) {
    used_ = bulk.Place(sent_.ok() ? session_->region() : std::span<std::byte>(), request_);
  }
  if (sent_.ok()) sent_ = Send();
}

absl::StatusOr<v1::SessionResponse> Call::Finish() {
  for (std::optional<Clock::time_point> first_failure;;) {
    v1::SessionResponse response;
    absl::Status status = sent_.ok() ? Receive(response) : sent_;
    if (status.ok()) {
      connection_.Return(effort_, std::move(session_));
      connection_.lost = false;
      connection_.draining = response.draining();
      if (response.has_error()) return wire::FromError(response.error());
      return response;
    }
    if (!absl::IsUnavailable(status)) return status;
    if (session_ != nullptr) bulk_.Reclaim(std::exchange(session_, {})->region(), request_);
    used_ = 0;

    // The other sessions have broken too. The first retry is free, since this one may have been
    // dead for a long time.
    connection_.DropIdleSessions();
    if (!first_failure) {
      first_failure = Clock::now();
    } else if (effort_ <= Effort::kBackground &&
               Clock::now() - *first_failure < connection_.options().retry_for) {
      std::this_thread::sleep_for(kRetryPause);
    } else {
      connection_.lost = true;
      return WithPayload(
          absl::UnavailableError(absl::StrFormat("cannot reach a Winnow server at %s: %s",
                                                 connection_.address(), status.message())),
          kNodeLostPayload);
    }
    sent_ = Open();
    if (sent_.ok()) sent_ = Send();
  }
}

absl::Status Call::CheckPatience() {
  if (connection_.closed()) return absl::FailedPreconditionError("the client is closed");
  const Clock::time_point now = Clock::now();
  if (now < next_check_) return absl::OkStatus();
  next_check_ = now + wire::kPatienceEvery;
  const ClientOptions& options = connection_.options();
  if (effort_ != Effort::kBackground && options.interrupted && options.interrupted()) {
    return absl::CancelledError("the call was interrupted");
  }
  if (now - start_ < timeout_) return absl::OkStatus();
  return absl::DeadlineExceededError(
      absl::StrFormat("%s did not answer within the timeout of %g seconds", connection_.address(),
                      timeout_.count()));
}

absl::Status Call::Open() {
  WINNOW_RETURN_IF_ERROR(CheckPatience());
  WINNOW_ASSIGN_OR_RETURN(session_, connection_.Take(effort_, patience_));
  return absl::OkStatus();
}

absl::Status Call::Send() {
  if (!chunks_ || chunks_->size() == 0) chunks_.emplace(request_);
  request_.set_parts(bulk_.PartsOn(*session_));
  request_.set_chunks(chunks_->size());
  WINNOW_RETURN_IF_ERROR(session_->Send(request_, used_, patience_));
  if (request_.parts() > 0) return bulk_.SendParts(*session_, patience_);
  v1::SessionRequest next;
  for (size_t i = 0; i < chunks_->size(); ++i) {
    WINNOW_RETURN_IF_ERROR(CheckPatience());
    chunks_->Fill(i, *next.mutable_chunk());
    WINNOW_RETURN_IF_ERROR(session_->Send(next, 0, patience_));
  }
  return absl::OkStatus();
}

absl::Status Call::Receive(v1::SessionResponse& response) {
  WINNOW_RETURN_IF_ERROR(session_->Receive(response, patience_));
  v1::SessionResponse next;
  for (uint64_t i = 0; i < response.chunks(); ++i) {
    WINNOW_RETURN_IF_ERROR(CheckPatience());
    WINNOW_RETURN_IF_ERROR(session_->Receive(next, patience_));
    WINNOW_RETURN_IF_ERROR(
        wire::AttachChunk(next.chunk(), response, std::numeric_limits<int64_t>::max()).status());
  }
  return TakeOutput(session_->region(), response);
}

}  // namespace winnow::client
