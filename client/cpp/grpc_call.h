#pragma once

#include <optional>

#include "grpcpp/grpcpp.h"
#include "session.h"

namespace winnow::client {

// One gRPC call, with one operation under way at a time, whose tag is `this`.
class GrpcCall {
 public:
  explicit GrpcCall(const Endpoint& endpoint);
  ~GrpcCall();

  // Whether the operation has ended.
  bool Poll();
  // Waits for that, and returns whether it succeeded. `patience` may be null, and if it ends
  // first, the call is cancelled.
  bool Await(const Patience& patience);
  // The error to report, once the call has ended with this status.
  absl::Status Explain(const grpc::Status& status) const;

  grpc::CompletionQueue queue;
  grpc::ClientContext context;

 private:
  bool Next(std::chrono::system_clock::time_point deadline);

  std::optional<bool> succeeded_;
  absl::Status abandoned_;
};

}  // namespace winnow::client
