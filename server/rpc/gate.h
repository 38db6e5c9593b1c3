#pragma once

#include <array>
#include <memory>
#include <string>

#include "grpcpp/grpcpp.h"
#include "server/rpc/options.h"
#include "server/rpc/tokens.h"
#include "server/session_table.h"

namespace winnow {

// Who may call, and how many at once. Refusals are told to the observer. Thread-safe.
class Gate {
 public:
  // In these two, `caller` has the client and its identity.
  struct Stream {
    CallOptions caller;
    std::unique_ptr<SessionTable::Place> place;
  };
  struct UnaryCall {
    CallOptions caller;
    Quota::Hold place;
    Quota::Hold thread_memory;
  };

  static absl::StatusOr<std::unique_ptr<Gate>> Create(Engine& engine, const RpcOptions& options);

  absl::StatusOr<Stream> AdmitStream(const grpc::ServerContext& context);
  // Calls of control have places of their own, so that no work can crowd them out.
  absl::StatusOr<UnaryCall> AdmitUnary(const grpc::ServerContext& context,
                                       const std::string& method, bool control);

  // Takes up the file of tokens if it has changed, and has then stayed the same since the last call
  // of this. Returns whether it did. After an error, the tokens are as before. For one thread.
  absl::StatusOr<bool> ReloadTokens() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  // What changes when a file is written or replaced.
  using FileStamp = std::array<int64_t, 4>;

  Gate(Engine& engine, const RpcOptions& options);

  FileStamp StampOfTokens() const;
  absl::Status LoadTokens() ABSL_LOCKS_EXCLUDED(mutex_);
  absl::StatusOr<CallOptions> Identify(const grpc::ServerContext& context)
      ABSL_LOCKS_EXCLUDED(mutex_);
  template <typename Admit>
  auto CountRefusal(const std::string& method, const Admit& admit);

  Engine& engine_;
  const std::string tokens_path_;
  SessionTable streams_;
  Quota unary_calls_;
  Quota control_calls_;
  FileStamp loaded_ = StampOfTokens();
  FileStamp last_seen_ = loaded_;

  absl::Mutex mutex_;
  Tokens tokens_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace winnow
