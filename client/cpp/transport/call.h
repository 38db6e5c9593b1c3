#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "transport/bulk.h"
#include "transport/connection.h"

namespace winnow::client {

// One request on its way to a server and back, with its retries. Once it has been started, any
// thread may use it. Whichever waits for it first drives it.
class Call {
 public:
  // One that the caller fills in, and then starts.
  explicit Call(std::shared_ptr<Connection> connection, Effort effort = Effort::kFull);
  // One that starts at once.
  Call(std::shared_ptr<Connection> connection, v1::SessionRequest message, Effort effort);
  // One that was never sent, and has ended with this error.
  explicit Call(absl::Status refusal) : outcome_(std::move(refusal)), ended_(true) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  // Sends the request, after which the bulk's views are no longer needed. Any error is kept.
  void Start();

  bool ended() const { return ended_; }
  // Whether Wait() has nothing to wait for.
  bool Answered() ABSL_LOCKS_EXCLUDED(mutex_);
  // Until it has ended, in whatever way. An error is the wait's own.
  absl::Status Wait() ABSL_LOCKS_EXCLUDED(mutex_);
  // Waits, and hands over the outcome. A reply can be taken only once.
  absl::StatusOr<v1::SessionResponse> Take() ABSL_LOCKS_EXCLUDED(mutex_);
  // The error that it has ended with, if nobody has taken that.
  absl::Status untaken_error() ABSL_LOCKS_EXCLUDED(mutex_);

  v1::SessionRequest request;  // It is emptied when the call ends.
  Bulk bulk;
  std::function<void(const v1::SessionRequest&)> on_success;  // May be null.
  // If set, the first try takes this session, and puts it back if it answers.
  std::unique_ptr<Session>* own_session = nullptr;

 private:
  using Clock = Waiter::Clock;

  absl::StatusOr<v1::SessionResponse> ReceiveOrRetry();
  absl::Status Open(Clock::time_point until);
  absl::Status Send();
  absl::Status Receive(v1::SessionResponse& response);

  const std::shared_ptr<Connection> connection_;
  const Effort effort_ = Effort::kFull;

  // These belong to the thread that drives it.
  std::optional<Waiter> waiter_;
  const Patience patience_ = [this] { return waiter_->Check(); };
  size_t used_ = 0;  // Of the session's region.
  std::optional<wire::OutgoingChunks> chunks_;
  std::unique_ptr<Session> session_;
  absl::Status sent_;

  absl::Mutex mutex_;
  bool driven_ ABSL_GUARDED_BY(mutex_) = false;
  bool taken_ ABSL_GUARDED_BY(mutex_) = false;
  absl::StatusOr<v1::SessionResponse> outcome_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> ended_ = false;
};

}  // namespace winnow::client
