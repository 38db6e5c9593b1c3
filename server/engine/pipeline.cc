#include "server/engine/pipeline.h"

#include <algorithm>

#include "winnow/status_macros.h"

namespace winnow {
namespace {

// Slices stay short for this long after a decode step. Longer ones are more efficient.
constexpr std::chrono::milliseconds kDecodingLasts(100);

// Asking a transport takes a system call, which a job that starts at once is spared.
constexpr std::chrono::milliseconds kAskIfCancelledAfter(1);

// A job holds pages, so it is destroyed here and not by its own thread.
void End(Ticket& ticket, absl::Status status) {
  ticket.job.reset();
  ticket.status = std::move(status);
  ticket.done = true;
}

}  // namespace

absl::StatusOr<Pipeline::Launches> Pipeline::CreateLaunches(Backend& backend,
                                                            int64_t workspace_bytes) {
  Launches launches;
  while (launches.size() < Backend::kStepsInFlight) {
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

  oldest_ = (oldest_ + 1) % Backend::kStepsInFlight;
  running_since_ = --in_flight_ > 0 ? state_.options.now() : kIdle;
  state_.options.observer->OnLaunch(static_cast<int>(oldest.tickets.size()), **compute);
  for (Ticket* ticket : oldest.tickets) {
    ticket->compute += **compute;
    --ticket->launches;
    TryFinish(*ticket);
  }
  oldest.tickets.clear();
  return true;
}

bool Pipeline::Dispatch() {
  if (!health_.ok()) {
    Fail(health_);
    return true;
  }
  if (in_flight_ == Backend::kStepsInFlight) return false;
  const Clock::time_point now = state_.options.now();
  if (Drop(now)) return true;

  const std::vector<Ticket*>& ready = line_.Ready();
  const bool decoding = now < decoding_until_;
  // A decode step is never queued behind two slices.
  const bool may_slice = std::ranges::any_of(ready, &Ticket::lengthy) &&
                         !(decoding && in_flight_ > 0 && slot(0).lengthy);
  Slot& next = slot(in_flight_);
  next.lengthy = may_slice && (decoded_last_ || std::ranges::all_of(ready, &Ticket::lengthy));
  next.launch.allowance =
      next.lengthy && decoding ? state_.options.slice_bytes : state_.options.launch_bytes();
  if (!Fill(next, ready)) return false;
  decoded_last_ = !next.lengthy;
  if (next.tickets.empty()) return true;

  if (!next.lengthy) decoding_until_ = now + kDecodingLasts;
  if (in_flight_++ == 0) running_since_ = now;
  if (const absl::Status status = next.launch.Start(); !status.ok()) Fail(status);
  return true;
}

absl::Status Pipeline::CheckWanted(const Ticket& ticket, Clock::time_point now) const {
  const CallOptions& call = ticket.call;
  if (ticket.lengthy && stopping_) return absl::UnavailableError("the server is shutting down");
  if (now > call.deadline) {
    return absl::DeadlineExceededError("the request's timeout passed before it was done");
  }
  if (now - ticket.arrival > kAskIfCancelledAfter && call.cancelled && call.cancelled()) {
    return absl::CancelledError("the request was cancelled before it was done");
  }
  return absl::OkStatus();
}

bool Pipeline::Drop(Clock::time_point now) {
  bool any = false;
  for (Ticket* ticket : line_.tickets()) {
    if (ticket->staged || ticket->done) continue;
    if (ticket->started && !(ticket->lengthy && ticket->job->undoable())) continue;
    ticket->status = CheckWanted(*ticket, now);
    if (ticket->status.ok()) continue;
    ticket->staged = any = true;
    TryFinish(*ticket);
  }
  return any;
}

bool Pipeline::Fill(Slot& slot, const std::vector<Ticket*>& ready) {
  Launch& launch = slot.launch;
  bool any = false;
  for (Ticket* ticket : ready) {
    if (ticket->lengthy != slot.lengthy) continue;
    any = true;
    if (!std::exchange(ticket->started, true)) {
      Tenant& tenant = state_.TenantOf(ticket->call.identity);
      if (const absl::Status status = ticket->job->Start(state_, tenant, launch); !status.ok()) {
        absl::IsInternal(status) ? Fail(status) : End(*ticket, status);
        if (!health_.ok()) break;
        continue;
      }
      ticket->lengthy = ticket->job->lengthy();
      if (ticket->lengthy != slot.lengthy) continue;
    }
    const int64_t entries = launch.entries();
    ticket->staged = ticket->job->Stage(launch);
    if (launch.entries() == entries) {
      TryFinish(*ticket);
      continue;
    }
    if (!std::exchange(ticket->launched, true)) {
      state_.options.observer->OnQueued(state_.options.now() - ticket->arrival);
    }
    ++ticket->launches;
    slot.tickets.push_back(ticket);
    line_.NoteServed(*ticket);
    // The launch is full. A job that has not started can still be dropped.
    if (!ticket->staged || launch.allowance <= 0) break;
  }
  return any;
}

void Pipeline::TryFinish(Ticket& ticket) {
  if (!ticket.staged || ticket.launches > 0) return;
  if (ticket.status.ok()) {
    ticket.job->Finish(state_, state_.TenantOf(ticket.call.identity), ticket.compute);
  } else if (ticket.started) {
    ticket.job->Undo();
  }
  End(ticket, ticket.status);
}

void Pipeline::Fail(const absl::Status& error) {
  health_.Update(error);
  for (Ticket* ticket : line_.tickets()) {
    if (!ticket->done) End(*ticket, health_);
  }
  for (Slot& slot : slots_) slot.tickets.clear();
  in_flight_ = 0;
  running_since_ = kIdle;
}

Seconds Pipeline::RunningFor() const {
  const Clock::time_point since = running_since_;
  return since == kIdle ? Seconds(0) : state_.options.now() - since;
}

}  // namespace winnow
