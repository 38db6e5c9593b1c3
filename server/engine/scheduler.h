#pragma once

#include <list>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "server/engine/job.h"

namespace winnow {

// Runs jobs in shared launches, with no thread and no timer of its own.
//
// A caller that finds the scheduler idle becomes its leader, and runs a round: one launch, filled
// by every job that is waiting. What arrives meanwhile is the next round. A job too large for one
// launch goes to the back of the line after each, so it delays the others by one launch at a time.
class Scheduler {
 public:
  Scheduler(State& state, Launch launch) : state_(state), launch_(std::move(launch)) {}

  // Blocks until the job is done. Jobs that name the same sequence run in the order they arrived.
  absl::Status Run(std::unique_ptr<Job> job, std::vector<absl::string_view> sequences,
                   const CallOptions& call) ABSL_LOCKS_EXCLUDED(mutex_);

  // The same, once no other job is waiting or running.
  absl::Status RunWhenIdle(std::unique_ptr<Job> job, std::vector<absl::string_view> sequences)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // Refuses new jobs, and waits for the others.
  void Stop() ABSL_LOCKS_EXCLUDED(mutex_);

  // The device's error, once it has had one. All jobs fail with it from then on.
  absl::Status health() const ABSL_LOCKS_EXCLUDED(mutex_);

  // Jobs that are waiting or running.
  int pending() const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Ticket {
    std::unique_ptr<Job> job;
    std::vector<absl::string_view> sequences;
    const CallOptions& call;
    bool started = false;
    bool staged = false;
    Seconds compute{};
    absl::Status status;

    bool done = false;  // Guarded by mutex_.
    absl::CondVar wake;
  };
  using Line = std::list<Ticket*>;

  bool Idle() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return pending_ == 0; }
  void Lead() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns the device's error, if any.
  absl::Status Round(Line& finished);
  // Starts the job if it is its turn. Returns false if it has to wait.
  absl::StatusOr<bool> TryStart(Ticket& ticket);
  void Retire(Ticket& ticket);

  // The leader's alone.
  State& state_;
  Launch launch_;
  Line line_;
  absl::flat_hash_set<absl::string_view> in_use_;   // By jobs that have started.
  absl::flat_hash_set<absl::string_view> awaited_;  // By jobs passed over in this round.

  mutable absl::Mutex mutex_;
  Line arrivals_ ABSL_GUARDED_BY(mutex_);
  int pending_ ABSL_GUARDED_BY(mutex_) = 0;
  bool led_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status health_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace winnow
