#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "call.h"

namespace winnow::client {

class Tracked;

// A call on a batch of sequences, from its sending until someone takes its outcome. Once it has
// been started or refused, any thread may use it.
class Flight {
 public:
  explicit Flight(Connection& connection) : call_(std::in_place, connection, request) {}

  void Start();
  void Refuse(absl::Status error);

  bool landed() const { return landed_; }
  // Whether Land() has nothing to wait for.
  bool Answered() ABSL_LOCKS_EXCLUDED(mutex_);
  // Waits for the reply, and tells the sequences what was written.
  void Land() ABSL_LOCKS_EXCLUDED(mutex_);
  // Lands, for a later call on the same layer. That must not go ahead if this is a write that
  // failed unnoticed. `noticed` says that the error is about to reach the user.
  absl::Status Precede(bool noticed) ABSL_LOCKS_EXCLUDED(mutex_);
  // Lands, and hands over the outcome, once.
  absl::StatusOr<v1::SessionResponse> Take() ABSL_LOCKS_EXCLUDED(mutex_);

  // To be filled in before it starts.
  v1::SessionRequest request;
  Bulk bulk;
  std::vector<std::weak_ptr<Tracked>> written;  // For a write, each item's sequence.

 private:
  absl::Mutex mutex_;
  std::optional<Call> call_;  // Until it lands.
  absl::StatusOr<v1::SessionResponse> outcome_;
  std::atomic<bool> landed_ = false;
  bool noticed_ = false;
};

// Bounds a client's asynchronous calls, each of which occupies a session until it lands.
class Flights {
 public:
  explicit Flights(int most) : most_(most) {}

  // Lands the oldest if there is no room for another.
  void MakeRoom() ABSL_LOCKS_EXCLUDED(mutex_);
  void Add(std::shared_ptr<Flight> flight) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  const int most_;
  absl::Mutex mutex_;
  std::deque<std::shared_ptr<Flight>> flights_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace winnow::client
