#pragma once

#include <atomic>
#include <chrono>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "grpcpp/alarm.h"
#include "grpcpp/grpcpp.h"

namespace winnow {

// Reads the server's sockets without waking any thread, for as long as sessions are busy.
//
// In gRPC, one of the threads that wait on a completion queue sleeps on all the sockets. It hands
// that role to a second and the message to a third, which takes longer than a step. So here no
// thread but Next()'s ever sleeps on a queue that polls, and that one only once all is quiet.
class Poller {
 public:
  // The builder's own threads then leave the sockets alone.
  explicit Poller(grpc::ServerBuilder& builder) : queue_(builder.AddCompletionQueue()) {}
  ~Poller();

  grpc::ServerCompletionQueue& queue() { return *queue_; }
  // Waits for the next event on that queue, and returns whether it succeeded. For one thread.
  bool Next();

  // For a thread that expects a message: keeps Next() awake, and reads what has arrived.
  void Poll();

 private:
  using Clock = std::chrono::steady_clock;

  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  grpc::CompletionQueue empty_;
  std::atomic<Clock::time_point> busy_until_;
  // Whoever clears this rings the bell. It is set again only after that has been heard.
  std::atomic<bool> asleep_ = false;
  bool bell_due_ = false;
  absl::Mutex mutex_;
  std::optional<grpc::Alarm> bell_;
};

// A completion queue whose waiters do not poll.
class QuietQueue : public grpc::CompletionQueue {
 public:
  QuietQueue() : CompletionQueue({GRPC_CQ_CURRENT_VERSION, GRPC_CQ_NEXT, GRPC_CQ_NON_POLLING}) {}
};

}  // namespace winnow
