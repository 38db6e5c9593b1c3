#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "session.h"
#include "winnow/types.h"

namespace winnow::client {

// The length of the random keys that make creation safe to retry.
inline constexpr size_t kKeyDigits = 32;

// Calls to one server, with retries. Each concurrent call has a session to itself.
class Connection {
 public:
  Connection(std::string address, ClientOptions options);

  // Takes the data out of a large request's tensors. A background call ignores `interrupted`.
  absl::StatusOr<v1::SessionResponse> Call(v1::SessionRequest& request, bool background = false);

  void Close();

 private:
  std::unique_ptr<Session> TakeSession() ABSL_LOCKS_EXCLUDED(mutex_);
  void DropIdleSessions() ABSL_LOCKS_EXCLUDED(mutex_);

  const std::string address_;
  const ClientOptions options_;
  const std::unique_ptr<v1::SessionService::Stub> stub_;
  std::atomic<uint64_t> next_id_ = 1;
  std::atomic<bool> closed_ = false;

  absl::Mutex mutex_;
  std::vector<std::unique_ptr<Session>> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace winnow::client
