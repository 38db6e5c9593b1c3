#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "session.h"
#include "winnow/types.h"

namespace winnow::client {

// The length of random names, such as the keys that make creation safe to retry.
inline constexpr size_t kKeyDigits = 32;

// The sessions with one server. Each call in flight has one to itself.
class Connection {
 public:
  Connection(std::string address, ClientOptions options);

  // Takes the data out of a large request's tensors. A background call ignores `interrupted`, and
  // takes no lane.
  absl::StatusOr<v1::SessionResponse> Call(v1::SessionRequest& request, bool background = false);

  OpenedSession Take(bool background, const Patience& patience) ABSL_LOCKS_EXCLUDED(mutex_);
  void Return(bool background, std::unique_ptr<Session> session) ABSL_LOCKS_EXCLUDED(mutex_);
  void DropIdleSessions() ABSL_LOCKS_EXCLUDED(mutex_);
  void Close();

  const std::string& address() const { return address_; }
  const ClientOptions& options() const { return options_; }
  bool closed() const { return closed_; }
  uint64_t NextId() { return next_id_++; }

 private:
  bool UsesLane(bool background) const { return options_.shared_memory && !background; }

  const std::string address_;
  const ClientOptions options_;
  const std::string name_;
  const std::shared_ptr<grpc::Channel> channel_;
  std::atomic<uint64_t> next_id_ = 1;
  std::atomic<bool> closed_ = false;

  absl::Mutex mutex_;
  // Streams, and lanes.
  std::array<std::vector<std::unique_ptr<Session>>, 2> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace winnow::client
