#pragma once

#include <optional>

#include "grpcpp/grpcpp.h"
#include "transport/session.h"
#include "winnow/v1/cache.grpc.pb.h"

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

  // Makes this a unary call, with a generated stub's AsyncX method, and waits for it.
  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> Unary(std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> (
                                     Stub::*method)(grpc::ClientContext*, const Request&,
                                                    grpc::CompletionQueue*),
                                 const Request& request, const Patience& patience) {
    Response response;
    grpc::Status status;
    const auto reader = (Stub(channel_).*method)(&context, request, &queue);
    reader->Finish(&response, &status, this);
    if (!Await(patience) || !status.ok()) return Explain(status);
    return response;
  }

  grpc::CompletionQueue queue;
  grpc::ClientContext context;

 private:
  bool Next(std::chrono::system_clock::time_point deadline);

  std::shared_ptr<grpc::Channel> channel_;
  std::optional<bool> succeeded_;
  absl::Status abandoned_;
};

// This needs no session, of which a busy server may have none to spare, and waits for no work
// there.
inline absl::StatusOr<v1::RenewSequencesResponse> Renew(const Endpoint& endpoint,
                                                        const v1::RenewSequencesRequest& request,
                                                        const Patience& patience) {
  return GrpcCall(endpoint).Unary(&v1::CacheService::Stub::AsyncRenewSequences, request, patience);
}

}  // namespace winnow::client
