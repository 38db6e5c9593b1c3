#pragma once

#include <atomic>
#include <vector>

#include "server/engine/scheduling/job_queue.h"

namespace winnow {

// Takes the queue's jobs through the device, for one thread at a time. One launch is filled and
// uploaded while the one before it computes.
//
// A launch holds either decode steps, as many as fit, or one slice of lengthy jobs. While both
// kinds wait, they alternate.
class Pipeline {
 public:
  using Launches = std::vector<Launch>;
  static absl::StatusOr<Launches> CreateLaunches(Backend& backend, int64_t workspace_bytes);

  Pipeline(State& state, Launches launches);

  JobQueue& queue() { return queue_; }

  // Finishes the oldest launch if the device is done with it. Returns whether it was.
  bool Collect();
  // Starts what it can, without waiting for the device. Returns whether it got anywhere.
  bool Dispatch();

  // From now on, no lengthy job is wanted. Any thread may call this.
  void StopLengthyJobs() { stopping_ = true; }

  // The device's error, once it has had one. All jobs fail with it from then on.
  const absl::Status& health() const { return health_; }
  // How long the device has been at its oldest launch. Any thread may ask.
  Seconds RunningFor() const;

 private:
  static constexpr Clock::time_point kIdle = Clock::time_point::max();

  struct Slot {
    Launch launch;
    bool lengthy = false;
    std::vector<QueuedJob*> jobs;
  };

  Slot& slot(int age) { return slots_[(oldest_ + age) % slots_.size()]; }
  absl::Status CheckWanted(const QueuedJob& queued, Clock::time_point now) const;
  // Gives up the jobs that are no longer wanted, and are lengthy or have not started.
  bool Drop(Clock::time_point now);
  // Returns whether any job got anywhere.
  bool Fill(Slot& slot, const std::vector<QueuedJob*>& ready);
  // Finishes the job if nothing of it is left to stage or to run.
  void TryFinish(QueuedJob& queued);
  void Fail(const absl::Status& error);

  State& state_;
  JobQueue queue_;
  std::vector<Slot> slots_;
  int oldest_ = 0;
  int in_flight_ = 0;
  bool decoded_last_ = false;
  Clock::time_point decoding_until_ = Clock::time_point::min();
  absl::Status health_;
  std::atomic<bool> stopping_ = false;
  std::atomic<Clock::time_point> running_since_ = kIdle;
};

}  // namespace winnow
