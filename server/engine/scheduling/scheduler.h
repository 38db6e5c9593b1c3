#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/engine/scheduling/pipeline.h"

namespace winnow {

// Runs jobs in shared launches, with no thread and no timer of its own.
//
// A caller that finds the scheduler idle becomes its leader. It drives the pipeline, for its own
// job and for those that arrive meanwhile, until its own is done. Then another caller takes over.
class Scheduler {
 public:
  using Sequences = std::vector<absl::string_view>;

  Scheduler(State& state, Pipeline::Launches launches)
      : state_(state), pipeline_(state, std::move(launches)), usage_(state.usage()) {}

  // Blocks until the job is done. Jobs that name the same sequence run in the order they arrived.
  absl::Status Run(std::unique_ptr<Job> job, Sequences sequences, const CallOptions& call)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // The same for one that is never refused: a further job of a request that was accepted, or one
  // that frees something or only looks.
  absl::Status Continue(std::unique_ptr<Job> job, Sequences sequences, const CallOptions& call)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // The same as Run(), once no other job is waiting or running.
  absl::Status RunWhenIdle(std::unique_ptr<Job> job, Sequences sequences, const CallOptions& call)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // Refuses new jobs, undoes the lengthy ones, and waits for the others.
  void Stop() ABSL_LOCKS_EXCLUDED(mutex_);

  // The device's error, once it has had one: all jobs fail with it from then on. Or that a launch
  // has hung, which no job will hear of.
  absl::Status health() const ABSL_LOCKS_EXCLUDED(mutex_);

  const EngineOptions& options() const { return state_.options; }

  // As of the last job that ended.
  Usage usage() const ABSL_LOCKS_EXCLUDED(mutex_);
  // Jobs that are waiting or running.
  int pending() const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  bool Idle() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return pending_ == 0; }
  absl::Status Serve(std::unique_ptr<Job> job, Sequences sequences, const CallOptions& call,
                     bool refusable) ABSL_LOCKS_EXCLUDED(mutex_);
  void Lead(const QueuedJob& own) ABSL_LOCKS_EXCLUDED(mutex_);
  // Wakes those whose jobs are done, and if `own` is, the next leader.
  void Release(const QueuedJob& own) ABSL_LOCKS_EXCLUDED(mutex_);

  // The leader's alone.
  State& state_;
  Pipeline pipeline_;

  Quota places_{{"requests in the queue", "max_queue", state_.options.max_queue}};
  mutable absl::Mutex mutex_;
  std::vector<QueuedJob*> arrivals_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> any_arrivals_ = false;
  int pending_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status health_ ABSL_GUARDED_BY(mutex_);
  Usage usage_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace winnow
