#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "grpcpp/grpcpp.h"
#include "server/rpc/tokens.h"

namespace winnow {

struct RpcOptions {
  // HOST:PORT, where port 0 picks a free one, or unix:PATH.
  std::string address = "127.0.0.1:50051";
  // Paths, each of which may be empty.
  std::string tokens;
  std::string tls_certificate;
  std::string tls_key;
  std::string tls_client_ca;
  // Lets `address` be beyond loopback with neither tokens nor client certificates.
  bool allow_unauthenticated = false;
  // The most sessions, and apart from those the most unary calls.
  int max_streams = 1024;
};

// Who may call. Thread-safe.
class Gate {
 public:
  static absl::StatusOr<std::unique_ptr<Gate>> Create(const RpcOptions& options,
                                                      Observer& observer);

  const std::shared_ptr<grpc::ServerCredentials>& credentials() const { return credentials_; }

  // The caller's client and identity. A refusal is counted under `method`.
  absl::StatusOr<CallOptions> Admit(const grpc::ServerContext& context,
                                    const std::string& method) const;
  // The same for a session, which takes a place until it is closed.
  absl::StatusOr<CallOptions> OpenStream(const grpc::ServerContext& context)
      ABSL_LOCKS_EXCLUDED(mutex_);
  void CloseStream() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  Gate(int max_streams, Observer& observer) : max_streams_(max_streams), observer_(observer) {}

  absl::Status Refuse(const std::string& method, absl::Status status) const;

  const int max_streams_;
  Observer& observer_;
  std::shared_ptr<grpc::ServerCredentials> credentials_;
  std::optional<Tokens> tokens_;
  absl::Mutex mutex_;
  int streams_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace winnow
