#include "server/engine/scheduling/pipeline.h"

#include <algorithm>

#include "winnow/status_macros.h"

namespace winnow {
namespace {

// Slices stay short for this long after a decode step. Longer ones are more efficient.
constexpr std::chrono::milliseconds kDecodingLasts(100);

// Asking a transport takes a system call, which a job that starts at once is spared.
constexpr std::chrono::milliseconds kAskIfCancelledAfter(1);

// A job holds pages, so it is destroyed here and not by its own thread.
void End(QueuedJob& queued, absl::Status status) {
  queued.job.reset();
  queued.status = std::move(status);
  queued.done = true;
}

}  // namespace

absl::StatusOr<Pipeline::Launches> Pipeline::CreateLaunches(Backend& backend,
                                                            int64_t workspace_bytes) {
  Launches launches;
  while (launches.size() < Backend::kLaunchesInFlight) {
    WINNOW_ASSIGN_OR_RETURN(Launch launch, Launch::Create(backend, workspace_bytes));
    launches.push_back(std::move(launch));
  }
  return launches;
}

Pipeline::Pipeline(State& state, Launches launches) : state_(state) {
  for (Launch& launch : launches) slots_.push_back({std::move(launch)});
}

bool Pipeline::Collect() {
  if (in_flight_ == 0) return false;
  Slot& oldest = slot(0);
  const absl::StatusOr<std::optional<Seconds>> compute = oldest.launch.Collect();
  if (!compute.ok()) {
    Fail(compute.status());
    return true;
  }
  if (!*compute) return false;

  oldest_ = (oldest_ + 1) % Backend::kLaunchesInFlight;
  running_since_ = --in_flight_ > 0 ? state_.options.now() : kIdle;
  state_.options.observer->OnLaunch(static_cast<int>(oldest.jobs.size()), **compute);
  for (QueuedJob* queued : oldest.jobs) {
    queued->compute += **compute;
    state_.TenantOf(queued->call.identity).compute += **compute / oldest.jobs.size();
    --queued->launches;
    TryFinish(*queued);
  }
  oldest.jobs.clear();
  return true;
}

bool Pipeline::Dispatch() {
  if (!health_.ok()) {
    Fail(health_);
    return true;
  }
  if (in_flight_ == Backend::kLaunchesInFlight) return false;
  const Clock::time_point now = state_.options.now();
  if (Drop(now)) return true;

  const std::vector<QueuedJob*>& ready = queue_.Ready();
  const bool decoding = now < decoding_until_;
  // A decode step is never queued behind two slices.
  const bool may_slice = std::ranges::any_of(ready, &QueuedJob::lengthy) &&
                         !(decoding && in_flight_ > 0 && slot(0).lengthy);
  Slot& next = slot(in_flight_);
  next.lengthy = may_slice && (decoded_last_ || std::ranges::all_of(ready, &QueuedJob::lengthy));
  next.launch.allowance =
      next.lengthy && decoding ? state_.options.slice_bytes : state_.options.launch_bytes();
  if (!Fill(next, ready)) return false;
  decoded_last_ = !next.lengthy;
  if (next.jobs.empty()) return true;

  if (!next.lengthy) decoding_until_ = now + kDecodingLasts;
  if (in_flight_++ == 0) running_since_ = now;
  if (const absl::Status status = next.launch.Start(); !status.ok()) Fail(status);
  return true;
}

absl::Status Pipeline::CheckWanted(const QueuedJob& queued, Clock::time_point now) const {
  const CallOptions& call = queued.call;
  if (queued.lengthy && stopping_) return absl::UnavailableError("the server is shutting down");
  if (now > call.deadline) {
    return absl::DeadlineExceededError("the request's timeout passed before it was done");
  }
  if (now - queued.arrival > kAskIfCancelledAfter && call.cancelled && call.cancelled()) {
    return absl::CancelledError("the request was cancelled before it was done");
  }
  return absl::OkStatus();
}

bool Pipeline::Drop(Clock::time_point now) {
  bool any = false;
  for (QueuedJob* queued : queue_.jobs()) {
    if (queued->staged || queued->done) continue;
    if (queued->started && !(queued->lengthy && queued->job->undoable())) continue;
    queued->status = CheckWanted(*queued, now);
    if (queued->status.ok()) continue;
    queued->staged = any = true;
    TryFinish(*queued);
  }
  return any;
}

bool Pipeline::Fill(Slot& slot, const std::vector<QueuedJob*>& ready) {
  Launch& launch = slot.launch;
  bool any = false;
  for (QueuedJob* queued : ready) {
    if (queued->lengthy != slot.lengthy) continue;
    any = true;
    if (!std::exchange(queued->started, true)) {
      Tenant& tenant = state_.TenantOf(queued->call.identity);
      if (const absl::Status status = queued->job->Start(state_, tenant, launch); !status.ok()) {
        absl::IsInternal(status) ? Fail(status) : End(*queued, status);
        if (!health_.ok()) break;
        continue;
      }
      queued->lengthy = queued->job->lengthy();
      if (queued->lengthy != slot.lengthy) continue;
    }
    const int64_t entries = launch.entries();
    queued->staged = queued->job->Stage(launch);
    if (launch.entries() == entries) {
      TryFinish(*queued);
      continue;
    }
    if (!std::exchange(queued->launched, true)) {
      state_.options.observer->OnQueued(state_.options.now() - queued->arrival);
    }
    ++queued->launches;
    slot.jobs.push_back(queued);
    queue_.NoteServed(*queued);
    // The launch is full. A job that has not started can still be dropped.
    if (!queued->staged || launch.allowance <= 0) break;
  }
  return any;
}

void Pipeline::TryFinish(QueuedJob& queued) {
  if (!queued.staged || queued.launches > 0) return;
  if (queued.status.ok()) {
    queued.job->Finish(state_, state_.TenantOf(queued.call.identity), queued.compute);
  } else if (queued.started) {
    queued.job->Undo();
  }
  End(queued, queued.status);
}

void Pipeline::Fail(const absl::Status& error) {
  health_.Update(error);
  for (QueuedJob* queued : queue_.jobs()) {
    if (!queued->done) End(*queued, health_);
  }
  for (Slot& slot : slots_) slot.jobs.clear();
  in_flight_ = 0;
  running_since_ = kIdle;
}

Seconds Pipeline::RunningFor() const {
  const Clock::time_point since = running_since_;
  return since == kIdle ? Seconds(0) : state_.options.now() - since;
}

}  // namespace winnow
