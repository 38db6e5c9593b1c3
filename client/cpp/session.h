#pragma once

#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "grpcpp/grpcpp.h"
#include "winnow/v1/session.grpc.pb.h"
#include "winnow/wire.h"

namespace winnow::client {

// One stream, used by one call at a time. The calling thread drives gRPC itself, so a call involves
// no other thread, and yet can be abandoned while it waits.
class Session {
 public:
  // Asked now and then during a wait. An error cancels the call, and becomes its result.
  using Patience = std::function<absl::Status()>;

  explicit Session(v1::SessionService::Stub& stub);
  ~Session();

  // An error is the transport's, and ends the session. The server's own errors are in the response.
  absl::Status Call(const v1::SessionRequest& request, const wire::OutgoingChunks& chunks,
                    v1::SessionResponse& response, const Patience& patience);

 private:
  // Each of these is false once the stream has ended.
  bool Await(const Patience& patience);
  bool Send(const v1::SessionRequest& request, const wire::OutgoingChunks& chunks,
            const Patience& patience);
  bool Receive(v1::SessionResponse& response, const Patience& patience);
  absl::Status End();

  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::SessionRequest, v1::SessionResponse>> stream_;
  bool started_ = false;
  bool ended_ = false;
  std::chrono::steady_clock::time_point next_check_;
  absl::Status abandoned_;
};

}  // namespace winnow::client
