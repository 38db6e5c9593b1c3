#pragma once

#include <atomic>
#include <chrono>
#include <shared_mutex>

#include "absl/synchronization/notification.h"
#include "grpcpp/grpcpp.h"

namespace winnow {

// Reads the server's sockets without waking any thread, for as long as sessions are busy.
//
// In gRPC, one of the threads that wait on a completion queue sleeps on all the sockets. It hands
// that role to a second and the message to a third, which takes longer than a step. So here only
// Drive() ever sleeps in gRPC, and only once all is quiet. For the same reason the server must not
// use gRPC's callback API, whose threads do.
class Poller {
 public:
  // The tag of one operation on the queue.
  struct Event {
    absl::Notification over;
    bool succeeded = false;
  };

  // The builder's own threads then leave the sockets alone.
  explicit Poller(grpc::ServerBuilder& builder) : queue_(builder.AddCompletionQueue()) {}
  ~Poller();

  grpc::ServerCompletionQueue* queue() { return queue_.get(); }

  // These wait for an event, and return whether it succeeded. While anyone waits, one thread must
  // be in Drive().
  bool Await(const Event& event);
  bool Drive(const Event& event);

 private:
  using Clock = std::chrono::steady_clock;

  // Delivers one event, whoever's it is. False if none came in time, or the queue has shut down.
  bool Deliver(std::chrono::system_clock::time_point deadline);

  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::atomic<Clock::time_point> busy_until_;
  // Shared by those who poll. Drive() has it to itself while it sleeps, so that nobody can take the
  // event that it waits for. The first event of all wakes it.
  std::shared_mutex polling_;
};

}  // namespace winnow
