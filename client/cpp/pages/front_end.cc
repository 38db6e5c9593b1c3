#include "front_end.h"

#include "winnow/random.h"
#include "winnow/status_macros.h"

namespace winnow::client {

struct FrontEnd::PagesLease {
  ~PagesLease() { leases.Drop(handle); }

  Leases& leases;
  std::string handle;
};

FrontEnd::FrontEnd(std::shared_ptr<Connection> connection, Leases& leases)
    : connection_(std::move(connection)), leases_(leases), name_(RandomHex(kKeyDigits)) {}

// The relays finish their calls first.
FrontEnd::~FrontEnd() {
  relays_.clear();
  ReleaseAll();
}

std::shared_ptr<void> FrontEnd::Lease(const std::string& handle, double seconds) {
  const std::shared_ptr<PagesLease> lease(new PagesLease{leases_, handle});
  absl::MutexLock lock(&mutex_);
  std::erase_if(leased_, [](const auto& other) { return other.expired(); });
  leased_.push_back(lease);
  return leases_.Hold(handle, lease, absl::Seconds(seconds));
}

void FrontEnd::ReleaseAll() {
  absl::ReleasableMutexLock lock(&mutex_);
  const std::vector<std::weak_ptr<PagesLease>> leased = std::exchange(leased_, {});
  lock.Release();
  for (const std::weak_ptr<PagesLease>& one : leased) {
    if (const std::shared_ptr<PagesLease> lease = one.lock()) leases_.Drop(lease->handle);
  }
  if (!leased.empty()) leases_.AwaitDropped(Effort::kCleanUp).IgnoreError();
}

absl::StatusOr<paged::Relay*> FrontEnd::RelayFor(int gpu, paged::RemotePages::MakeRelay make) {
  WINNOW_RETURN_IF_ERROR(CheckNotForked());
  absl::MutexLock lock(&opening_);
  if (const auto known = relays_.find(gpu); known != relays_.end()) return known->second.get();
  std::unique_ptr<Session> lane;
  if (connection_->options().shared_memory) {
    // An idle lane may have been closed by now, and this one cannot be replaced.
    const Waiter waiter(*connection_, Effort::kUninterrupted);
    WINNOW_ASSIGN_OR_RETURN(
        lane, OpenLaneSession(connection_->endpoint(), [&] { return waiter.Check(); }));
  }
  const auto first_slot = static_cast<int>((relays_.size() + 1) * paged::PlanNumbers().size());
  WINNOW_ASSIGN_OR_RETURN(
      std::unique_ptr<paged::Relay> relay,
      make(std::make_unique<ParcelSession>(*this, first_slot, std::move(lane))));
  return (relays_[gpu] = std::move(relay)).get();
}

absl::Status FrontEnd::Check() {
  absl::MutexLock lock(&opening_);
  for (const auto& [gpu, relay] : relays_) WINNOW_RETURN_IF_ERROR(relay->Check());
  return absl::OkStatus();
}

absl::Status FrontEnd::InTurn(absl::FunctionRef<absl::Status()> call) {
  WINNOW_RETURN_IF_ERROR(CheckNotForked());
  {
    absl::MutexLock lock(&mutex_);
    WINNOW_RETURN_IF_ERROR(Waiter(*connection_).Await(mutex_, absl::Condition(&idle_)));
    idle_ = false;
  }
  const absl::Status status = call();
  absl::MutexLock lock(&mutex_);
  idle_ = true;
  return status;
}

}  // namespace winnow::client
