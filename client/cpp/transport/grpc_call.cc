#include "transport/grpc_call.h"

#include "winnow/spin.h"

namespace winnow::client {

GrpcCall::GrpcCall(const Endpoint& endpoint) : channel_(endpoint.channel) {
  context.AddMetadata(wire::kClientKey, endpoint.client);
  if (!endpoint.token.empty())
    context.AddMetadata(wire::kAuthorizationKey, "Bearer " + endpoint.token);
}

GrpcCall::~GrpcCall() {
  queue.Shutdown();
  while (Next(std::chrono::system_clock::time_point::max())) {
  }
}

bool GrpcCall::Next(std::chrono::system_clock::time_point deadline) {
  void* tag = nullptr;
  bool ok = false;
  if (queue.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) return false;
  succeeded_ = ok;
  return true;
}

bool GrpcCall::Poll() { return succeeded_ || Next({}); }

bool GrpcCall::Await(const Patience& patience) {
  SpinUntil([this] { return Poll(); });
  while (!succeeded_ && !Next(std::chrono::system_clock::now() + wire::kPatienceEvery)) {
    if (!abandoned_.ok() || !patience) continue;
    abandoned_ = patience();
    if (!abandoned_.ok()) context.TryCancel();
  }
  return *std::exchange(succeeded_, {}) && abandoned_.ok();
}

absl::Status GrpcCall::Explain(const grpc::Status& status) const {
  if (!abandoned_.ok()) return abandoned_;
  switch (status.error_code()) {
    case grpc::FAILED_PRECONDITION:
    case grpc::RESOURCE_EXHAUSTED:
    case grpc::UNAUTHENTICATED:
    case grpc::UNIMPLEMENTED:
      return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
    default:
      return absl::UnavailableError(status.error_message());
  }
}

}  // namespace winnow::client
