#include "nodes/leases.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "transport/grpc_call.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

// A lease survives two lost renewals.
constexpr int kRenewalsPerLease = 4;

}  // namespace

Leases::Leases(Connection& connection)
    : connection_(connection),
      renewer_([this] { KeepRenewing(); }),
      releaser_([this] { KeepReleasing(); }) {}

std::shared_ptr<void> Leases::Hold(const std::string& handle, std::shared_ptr<void> holder,
                                   absl::Duration lease) {
  absl::MutexLock lock(&mutex_);
  Entry& entry = entries_[handle];
  if (std::shared_ptr<void> known = entry.holder.lock()) return known;
  entry = {holder, lease};
  if (const absl::Time due = absl::Now() + lease / kRenewalsPerLease; due < due_) {
    due_ = due;
    due_changed_.Signal();
  }
  return holder;
}

void Leases::Forget(const std::string& handle) {
  if (!CheckNotForked().ok()) return;
  absl::MutexLock lock(&mutex_);
  entries_.erase(handle);
}

void Leases::Drop(const std::string& handle) {
  if (!CheckNotForked().ok()) return;
  absl::MutexLock lock(&mutex_);
  entries_.erase(handle);
  if (stopped_) return;
  dropped_.push_back(handle);
  ++drops_;
}

absl::Status Leases::AwaitDropped(Effort effort) {
  WINNOW_RETURN_IF_ERROR(CheckNotForked());
  absl::MutexLock lock(&mutex_);
  const auto done = [this, drops = drops_]()
                        ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return releases_ >= drops; };
  return Waiter(connection_, effort).Await(mutex_, absl::Condition(&done));
}

void Leases::Stop() {
  connection_.Close();
  absl::MutexLock lock(&mutex_);
  stopped_ = true;
  due_changed_.Signal();
}

bool Leases::AwaitRenewal(v1::RenewSequencesRequest& request) {
  absl::MutexLock lock(&mutex_);
  while (!stopped_ && absl::Now() < due_) due_changed_.WaitWithDeadline(&mutex_, due_);
  std::erase_if(entries_, [](const auto& entry) { return entry.second.holder.expired(); });
  request.clear_sequences();
  absl::Duration shortest = absl::InfiniteDuration();
  for (const auto& [handle, entry] : entries_) {
    request.add_sequences(handle);
    shortest = std::min(shortest, entry.lease);
  }
  due_ = absl::Now() + shortest / kRenewalsPerLease;
  return !stopped_;
}

void Leases::KeepRenewing() {
  for (v1::RenewSequencesRequest request; AwaitRenewal(request);) {
    if (request.sequences().empty()) continue;
    // After a failure, the next renewal is the retry.
    const Waiter waiter(connection_, Effort::kUninterrupted);
    const auto reply = Renew(connection_.endpoint(), request, [&] { return waiter.Check(); });
    if (!reply.ok()) continue;
    for (const int lost : reply->lost()) Forget(request.sequences(lost));
  }
}

void Leases::KeepReleasing() {
  const auto needed = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopped_ || !dropped_.empty();
  };
  absl::MutexLock lock(&mutex_);
  for (mutex_.Await(absl::Condition(&needed)); !stopped_; mutex_.Await(absl::Condition(&needed))) {
    const std::vector<std::string> handles = std::exchange(dropped_, {});
    mutex_.Unlock();
    v1::SessionRequest call;
    call.mutable_release_sequences()->mutable_sequences()->Add(handles.begin(), handles.end());
    connection_.Call(call, Effort::kUninterrupted).IgnoreError();  // Then their leases will end.
    mutex_.Lock();
    releases_ += std::ssize(handles);
  }
}

}  // namespace winnow::client
