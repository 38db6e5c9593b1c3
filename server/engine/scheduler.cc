#include "server/engine/scheduler.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "winnow/status_macros.h"

namespace winnow {

absl::Status Scheduler::Run(std::unique_ptr<Job> job, std::vector<absl::string_view> sequences,
                            const CallOptions& call) {
  Ticket ticket = {.job = std::move(job), .sequences = std::move(sequences), .call = call};
  absl::MutexLock lock(&mutex_);
  if (stopping_) return absl::UnavailableError("the server is shutting down");
  if (pending_ >= state_.options.max_queue) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%d requests are in the queue, which is the limit (--max_queue)", pending_));
  }
  ++pending_;
  arrivals_.push_back(&ticket);
  while (!ticket.done) led_ ? ticket.wake.Wait(&mutex_) : Lead();
  --pending_;

  // If nobody leads, whoever is first in line takes over.
  if (!led_) {
    line_.splice(line_.end(), arrivals_);
    if (!line_.empty()) line_.front()->wake.Signal();
  }
  return ticket.status;
}

absl::Status Scheduler::RunWhenIdle(std::unique_ptr<Job> job,
                                    std::vector<absl::string_view> sequences) {
  mutex_.LockWhen(absl::Condition(this, &Scheduler::Idle));
  mutex_.Unlock();
  return Run(std::move(job), std::move(sequences), {});
}

void Scheduler::Lead() {
  led_ = true;
  line_.splice(line_.end(), arrivals_);
  absl::Status health = health_;
  Line finished;

  mutex_.Unlock();
  if (health.ok()) health = Round(finished);
  if (!health.ok()) {
    for (Ticket* ticket : line_) ticket->status = health;
    finished.splice(finished.end(), line_);
  }
  for (Ticket* ticket : finished) Retire(*ticket);
  state_.options.observer->OnUsage(state_.usage());
  mutex_.Lock();

  health_ = health;
  for (Ticket* ticket : finished) {
    ticket->done = true;
    ticket->wake.Signal();
  }
  led_ = false;
}

absl::Status Scheduler::Round(Line& finished) {
  Line served;
  absl::Status health;
  awaited_.clear();
  for (auto next = line_.begin(); next != line_.end() && health.ok();) {
    const auto place = next++;
    Ticket& ticket = **place;
    const absl::StatusOr<bool> running = ticket.started ? true : TryStart(ticket);
    if (!running.ok()) {
      ticket.status = running.status();
      if (absl::IsInternal(ticket.status)) health = ticket.status;
      finished.splice(finished.end(), line_, place);
    } else if (*running) {
      const size_t entries = launch_.entries();
      ticket.staged = ticket.job->Stage(launch_);
      if (launch_.entries() > entries) {
        served.splice(served.end(), line_, place);
      } else if (ticket.staged) {
        ticket.job->Finish(state_, ticket.compute);
        Retire(ticket);
        finished.splice(finished.end(), line_, place);
      }
    }
  }
  if (served.empty()) return health;

  const absl::StatusOr<Seconds> compute = health.ok() ? launch_.Run() : health;
  if (compute.ok()) {
    state_.options.observer->OnLaunch(static_cast<int>(served.size()), *compute);
    served.remove_if([&](Ticket* ticket) {
      ticket->compute += *compute;
      if (!ticket->staged) return false;
      ticket->job->Finish(state_, ticket->compute);
      finished.push_back(ticket);
      return true;
    });
  }
  line_.splice(line_.end(), served);
  return compute.status();
}

absl::StatusOr<bool> Scheduler::TryStart(Ticket& ticket) {
  if (state_.options.now() > ticket.call.deadline) {
    return absl::DeadlineExceededError("the request's timeout passed before it could start");
  }
  if (ticket.call.cancelled && ticket.call.cancelled()) {
    return absl::CancelledError("the request was cancelled before it could start");
  }
  if (std::ranges::any_of(ticket.sequences, [&](absl::string_view sequence) {
        return in_use_.contains(sequence) || awaited_.contains(sequence);
      })) {
    awaited_.insert(ticket.sequences.begin(), ticket.sequences.end());
    return false;
  }
  WINNOW_RETURN_IF_ERROR(ticket.job->Start(state_, launch_));
  in_use_.insert(ticket.sequences.begin(), ticket.sequences.end());
  return ticket.started = true;
}

// A job holds pages, so it is the leader who destroys it.
void Scheduler::Retire(Ticket& ticket) {
  ticket.job.reset();
  if (!std::exchange(ticket.started, false)) return;
  for (const absl::string_view sequence : ticket.sequences) in_use_.erase(sequence);
}

void Scheduler::Stop() {
  absl::MutexLock lock(&mutex_);
  stopping_ = true;
  mutex_.Await(absl::Condition(this, &Scheduler::Idle));
}

absl::Status Scheduler::health() const {
  absl::MutexLock lock(&mutex_);
  return health_;
}

int Scheduler::pending() const {
  absl::MutexLock lock(&mutex_);
  return pending_;
}

}  // namespace winnow
