#include "transport/waiter.h"

#include <pthread.h>

#include <atomic>
#include <thread>

#include "absl/strings/str_format.h"
#include "transport/connection.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

constexpr std::chrono::seconds kMoment(2);
constexpr std::chrono::milliseconds kRetryPause(50);

std::atomic<bool> forked = false;
thread_local bool in_signal_handler = false;
// It spans calls, so that a long series of short ones can be interrupted too.
thread_local Waiter::Clock::time_point next_interruption;

bool Interrupted(const ClientOptions& options, Waiter::Clock::time_point now) {
  if (!options.interrupted || now < next_interruption) return false;
  const bool was_in_handler = std::exchange(in_signal_handler, true);
  const bool interrupted = options.interrupted();
  in_signal_handler = was_in_handler;
  if (!interrupted) next_interruption = now + wire::kPatienceEvery;
  return interrupted;
}

}  // namespace

void ForbidUseAfterFork() {
  [[maybe_unused]] static const int kOnce = pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

absl::Status CheckNotForked() {
  if (!forked) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "this process was forked from one that had connected to Winnow, and gRPC does not survive "
      "that: fork before connecting, or start processes by \"spawn\"");
}

bool InSignalHandler() { return in_signal_handler; }

Waiter::Waiter(const Connection& connection, Effort effort)
    : connection_(connection),
      interruptible_(effort != Effort::kUninterrupted && effort != Effort::kCleanUp),
      timeout_(effort >= Effort::kQuick ? kMoment : connection.options().timeout) {}

absl::Status Waiter::Check() const {
  WINNOW_RETURN_IF_ERROR(CheckNotForked());
  const Clock::time_point now = Clock::now();
  if (interruptible_ && Interrupted(connection_.options(), now)) {
    return absl::CancelledError("the call was interrupted");
  }
  if (connection_.closed()) return absl::FailedPreconditionError("the client is closed");
  if (now - start_ < timeout_) return absl::OkStatus();
  return absl::DeadlineExceededError(
      absl::StrFormat("%s did not answer within the timeout of %g seconds", connection_.address(),
                      timeout_.count()));
}

absl::Status Waiter::Pause() const {
  std::this_thread::sleep_for(kRetryPause);
  return Check();
}

absl::Status Waiter::Await(absl::Mutex& mutex, const absl::Condition& done) const {
  while (!done.Eval() && !mutex.AwaitWithTimeout(done, absl::FromChrono(wire::kPatienceEvery))) {
    if (in_signal_handler && Clock::now() - start_ > kMoment) {
      return absl::FailedPreconditionError(
          "a signal handler cannot wait for the call that it has interrupted");
    }
    mutex.Unlock();
    const absl::Status status = Check();
    mutex.Lock();
    WINNOW_RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

}  // namespace winnow::client
