#include "connection.h"

#include <thread>

#include "absl/strings/str_format.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kRetryPause(50);

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // gRPC's own pauses grow to two minutes, during which a restarted server would seem dead.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  // gRPC would keep a copy of what was sent, to retry it. This class does that itself.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

}  // namespace

Connection::Connection(std::string address, ClientOptions options)
    : address_(std::move(address)),
      options_(std::move(options)),
      stub_(v1::SessionService::NewStub(OpenChannel(address_))) {}

absl::StatusOr<v1::SessionResponse> Connection::Call(v1::SessionRequest& request, bool background) {
  const Clock::time_point start = Clock::now();
  const Session::Patience patience = [&] {
    if (closed_) return absl::FailedPreconditionError("the client is closed");
    if (!background && options_.interrupted && options_.interrupted()) {
      return absl::CancelledError("the call was interrupted");
    }
    if (Clock::now() - start < options_.timeout) return absl::OkStatus();
    return absl::DeadlineExceededError(absl::StrFormat(
        "%s did not answer within the timeout of %g seconds", address_, options_.timeout.count()));
  };
  if (closed_) return patience();

  const wire::OutgoingChunks chunks(request);
  request.set_id(next_id_++);
  request.set_chunks(chunks.size());
  request.set_timeout_micros(static_cast<uint64_t>(std::min(options_.timeout.count() * 1e6, 1e18)));
  for (std::optional<Clock::time_point> first_failure;;) {
    std::unique_ptr<Session> session = TakeSession();
    v1::SessionResponse response;
    absl::Status status = session->Call(request, chunks, response, patience);
    if (status.ok()) {
      absl::MutexLock lock(&mutex_);
      idle_.push_back(std::move(session));
      if (response.has_error()) return wire::FromError(response.error());
      return response;
    }
    if (!absl::IsUnavailable(status)) return status;

    // The other sessions have broken too. The first retry is free, since this one may have been
    // dead for a long time.
    DropIdleSessions();
    if (!first_failure) {
      first_failure = Clock::now();
      continue;
    }
    if (Clock::now() - *first_failure >= options_.retry_for) {
      return absl::UnavailableError(
          absl::StrFormat("cannot reach a Winnow server at %s: %s", address_, status.message()));
    }
    std::this_thread::sleep_for(kRetryPause);
    WINNOW_RETURN_IF_ERROR(patience());
  }
}

std::unique_ptr<Session> Connection::TakeSession() {
  absl::MutexLock lock(&mutex_);
  if (idle_.empty()) return std::make_unique<Session>(*stub_);
  std::unique_ptr<Session> session = std::move(idle_.back());
  idle_.pop_back();
  return session;
}

void Connection::DropIdleSessions() {
  absl::MutexLock lock(&mutex_);
  idle_.clear();
}

void Connection::Close() {
  closed_ = true;
  DropIdleSessions();
}

}  // namespace winnow::client
