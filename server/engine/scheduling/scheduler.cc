#include "server/engine/scheduling/scheduler.h"

#include <thread>

#include "absl/strings/str_format.h"
#include "winnow/spin.h"
#include "winnow/status_macros.h"

namespace winnow {

absl::Status Scheduler::Run(std::unique_ptr<Job> job, Sequences sequences,
                            const CallOptions& call) {
  WINNOW_ASSIGN_OR_RETURN(const Quota::Hold place, places_.Take(call.identity));
  return Serve(std::move(job), std::move(sequences), call, /*refusable=*/true);
}

absl::Status Scheduler::Continue(std::unique_ptr<Job> job, Sequences sequences,
                                 const CallOptions& call) {
  return Serve(std::move(job), std::move(sequences), call, /*refusable=*/false);
}

absl::Status Scheduler::RunWhenIdle(std::unique_ptr<Job> job, Sequences sequences,
                                    const CallOptions& call) {
  mutex_.LockWhen(absl::Condition(this, &Scheduler::Idle));
  mutex_.Unlock();
  return Run(std::move(job), std::move(sequences), call);
}

absl::Status Scheduler::Serve(std::unique_ptr<Job> job, Sequences sequences,
                              const CallOptions& call, bool refusable) {
  const bool lengthy = job->lengthy();
  QueuedJob queued = {std::move(job), std::move(sequences), call, lengthy, state_.options.now()};
  bool led = false;
  {
    absl::MutexLock lock(&mutex_);
    if (refusable && stopping_) return absl::UnavailableError("the server is shutting down");
    led = pending_++ > 0;
    arrivals_.push_back(&queued);
    any_arrivals_ = true;
  }
  if (led && !SpinUntil([&] { return queued.wake.HasBeenNotified(); })) {
    queued.wake.WaitForNotification();
  }
  if (!queued.done) Lead(queued);
  return queued.status;
}

void Scheduler::Lead(const QueuedJob& own) {
  for (bool stuck = false; !own.done;) {
    if (any_arrivals_) {
      absl::MutexLock lock(&mutex_);
      for (QueuedJob* queued : std::exchange(arrivals_, {})) pipeline_.queue().Add(*queued);
      any_arrivals_ = stuck = false;
    }
    stuck = !pipeline_.Collect() && (stuck || !pipeline_.Dispatch());
    stuck ? std::this_thread::yield() : Release(own);
  }
}

void Scheduler::Release(const QueuedJob& own) {
  std::vector<QueuedJob*> woken = pipeline_.queue().Sweep();
  if (woken.empty()) return;
  const Usage usage = state_.usage();
  {
    absl::MutexLock lock(&mutex_);
    health_ = pipeline_.health();
    usage_ = usage;
    pending_ -= static_cast<int>(woken.size());
    if (own.done && pending_ > 0) {
      // The latest to arrive is the likeliest to be awake, and to stay longest.
      woken.insert(woken.begin(),
                   (arrivals_.empty() ? pipeline_.queue().jobs() : arrivals_).back());
    }
  }
  for (QueuedJob* queued : woken) {
    if (queued != &own) queued->wake.Notify();
  }
}

void Scheduler::Stop() {
  absl::MutexLock lock(&mutex_);
  stopping_ = true;
  pipeline_.StopLengthyJobs();
  mutex_.Await(absl::Condition(this, &Scheduler::Idle));
}

absl::Status Scheduler::health() const {
  if (const Seconds running = pipeline_.RunningFor(); running > options().launch_timeout) {
    return absl::InternalError(absl::StrFormat(
        "a launch has hung: it has run for %g seconds, and the limit is %g (--launch_timeout)",
        running.count(), options().launch_timeout.count()));
  }
  absl::MutexLock lock(&mutex_);
  return health_;
}

Usage Scheduler::usage() const {
  absl::MutexLock lock(&mutex_);
  return usage_;
}

int Scheduler::pending() const {
  absl::MutexLock lock(&mutex_);
  return pending_;
}

}  // namespace winnow
