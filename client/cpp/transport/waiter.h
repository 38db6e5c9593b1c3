#pragma once

#include <chrono>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace winnow::client {

class Connection;

// How hard a call tries. Only the first takes a lane.
enum class Effort : uint8_t {
  kFull,
  kUninterrupted,  // Ignores `interrupted`.
  kOnce,           // Does not wait for a server that cannot be reached.
  kQuick,          // Nor more than a moment for one that is slow.
  kCleanUp,        // The same, and ignores `interrupted`.
};

// From now on, a child of this process cannot use a client: gRPC's threads and sockets, and the
// lanes, are its parent's.
void ForbidUseAfterFork();
// An error in such a child, which must leave all that it has inherited untouched.
absl::Status CheckNotForked();

// Whether this thread is inside `interrupted`, where Python runs its signal handlers.
bool InSignalHandler();

// All of the client's waiting goes through one of these. It ends a wait once the timeout has
// passed, the client is closed, or the caller is interrupted.
class Waiter {
 public:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  explicit Waiter(const Connection& connection, Effort effort = Effort::kFull);

  Seconds timeout() const { return timeout_; }
  // Whether to go on. A transport asks this while it waits.
  absl::Status Check() const;
  // Between two tries.
  absl::Status Pause() const;
  // For what another thread or call is to do.
  absl::Status Await(absl::Mutex& mutex, const absl::Condition& done) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

 private:
  const Connection& connection_;
  const bool interruptible_;
  const Seconds timeout_;
  const Clock::time_point start_ = Clock::now();
};

}  // namespace winnow::client
