#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "transport/channel.h"
#include "transport/session.h"
#include "transport/waiter.h"

namespace winnow::client {

// The length of random names, such as the keys that make creation safe to retry.
inline constexpr size_t kKeyDigits = 32;

// The sessions with one server. Each call in flight has one to itself. Thread-safe.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Route route, ClientOptions options, Credentials credentials);

  // Makes a Call, and waits for it. The request is used up.
  absl::StatusOr<v1::SessionResponse> Call(v1::SessionRequest& request,
                                           Effort effort = Effort::kFull);

  OpenedSession Take(Effort effort, const Patience& patience) ABSL_LOCKS_EXCLUDED(mutex_);
  void Return(Effort effort, std::unique_ptr<Session> session) ABSL_LOCKS_EXCLUDED(mutex_);
  void DropIdleSessions() ABSL_LOCKS_EXCLUDED(mutex_);
  void Close();

  // For a new session or a unary call.
  Endpoint endpoint() ABSL_LOCKS_EXCLUDED(mutex_);
  const std::string& address() const { return route_.address; }
  const ClientOptions& options() const { return options_; }
  bool closed() const { return closed_; }
  uint64_t NextId() { return next_id_++; }
  // Whether a call would not have to connect first. If it would, connecting begins.
  bool Ready() { return endpoint().channel->GetState(true) == GRPC_CHANNEL_READY; }

  // As of the latest call.
  std::atomic<bool> lost = false;
  std::atomic<bool> draining = false;

 private:
  bool UsesLane(Effort effort) const { return options_.shared_memory && effort == Effort::kFull; }

  const Route route_;
  const ClientOptions options_;
  std::atomic<uint64_t> next_id_ = 1;
  std::atomic<bool> closed_ = false;

  absl::Mutex mutex_;
  Credentials credentials_ ABSL_GUARDED_BY(mutex_);
  Endpoint endpoint_ ABSL_GUARDED_BY(mutex_);
  // Streams, and lanes.
  std::array<std::vector<std::unique_ptr<Session>>, 2> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace winnow::client
