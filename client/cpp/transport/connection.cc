#include "transport/connection.h"

#include "absl/strings/ascii.h"
#include "transport/call.h"
#include "winnow/random.h"

namespace winnow::client {

Connection::Connection(Route route, ClientOptions options, Credentials credentials)
    : route_(std::move(route)),
      options_(std::move(options)),
      credentials_(std::move(credentials)),
      endpoint_{OpenChannel(route_, options_, credentials_), RandomHex(kKeyDigits),
                std::string(absl::StripAsciiWhitespace(options_.token)), options_.keepalive} {}

absl::StatusOr<v1::SessionResponse> Connection::Call(v1::SessionRequest& request, Effort effort) {
  return client::Call(shared_from_this(), std::move(request), effort).Take();
}

Endpoint Connection::endpoint() {
  absl::MutexLock lock(&mutex_);
  // A channel that has failed tries again only after pauses, and only while some call polls it. A
  // new one tries at once, and with the certificates that are on disk now.
  if (endpoint_.channel->GetState(false) == GRPC_CHANNEL_TRANSIENT_FAILURE) {
    credentials_ = CredentialsFor(options_).value_or(credentials_);
    endpoint_.channel = OpenChannel(route_, options_, credentials_);
  }
  return endpoint_;
}

OpenedSession Connection::Take(Effort effort, const Patience& patience) {
  const bool lane = UsesLane(effort);
  if (absl::MutexLock lock(&mutex_); !idle_[lane].empty()) {
    std::unique_ptr<Session> session = std::move(idle_[lane].back());
    idle_[lane].pop_back();
    return session;
  }
  return (lane ? OpenLaneSession : OpenGrpcSession)(endpoint(), patience);
}

void Connection::Return(Effort effort, std::unique_ptr<Session> session) {
  absl::MutexLock lock(&mutex_);
  if (!closed_) idle_[UsesLane(effort)].push_back(std::move(session));
}

void Connection::DropIdleSessions() {
  absl::MutexLock lock(&mutex_);
  idle_ = {};
}

void Connection::Close() {
  closed_ = true;
  DropIdleSessions();
}

}  // namespace winnow::client
