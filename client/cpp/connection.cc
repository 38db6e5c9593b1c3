#include "connection.h"

#include "call.h"
#include "grpcpp/grpcpp.h"
#include "winnow/random.h"

namespace winnow::client {
namespace {

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // gRPC's own pauses grow to two minutes, during which a restarted server would seem dead.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  // gRPC would keep a copy of what was sent, to retry it. Call does that itself.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // Otherwise all of a process's clients would queue on one TCP connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

}  // namespace

Connection::Connection(std::string address, ClientOptions options)
    : address_(std::move(address)),
      options_(std::move(options)),
      name_(RandomHex(kKeyDigits)),
      channel_(OpenChannel(address_)) {}

absl::StatusOr<v1::SessionResponse> Connection::Call(v1::SessionRequest& request, bool background) {
  client::Call call(*this, request, background);
  call.Start({});
  return call.Finish();
}

OpenedSession Connection::Take(bool background, const Patience& patience) {
  const bool lane = UsesLane(background);
  if (absl::MutexLock lock(&mutex_); !idle_[lane].empty()) {
    std::unique_ptr<Session> session = std::move(idle_[lane].back());
    idle_[lane].pop_back();
    return session;
  }
  return (lane ? OpenLaneSession : OpenGrpcSession)(channel_, name_, patience);
}

void Connection::Return(bool background, std::unique_ptr<Session> session) {
  absl::MutexLock lock(&mutex_);
  if (!closed_) idle_[UsesLane(background)].push_back(std::move(session));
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
