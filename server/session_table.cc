#include "server/session_table.h"

#include "winnow/status_macros.h"

namespace winnow {

void SessionTable::Place::Occupy(std::function<void()> end) {
  absl::MutexLock lock(&table_.mutex_);
  end_ = std::move(end);
  table_.occupied_.insert(this);
  table_.Report();
}

bool SessionTable::Place::AwaitClient(absl::FunctionRef<bool()> transfer) {
  idle_since_ = table_.engine_.options().now();
  const bool open = transfer();
  idle_since_ = kBusy;
  return open;
}

SessionTable::Place::~Place() {
  count_ = {};
  memory_ = {};
  absl::MutexLock lock(&table_.mutex_);
  if (table_.occupied_.erase(this) > 0) table_.Report();
}

absl::StatusOr<std::unique_ptr<SessionTable::Place>> SessionTable::Take(const Identity& identity) {
  while (true) {
    absl::StatusOr<std::unique_ptr<Place>> place = TakeFree(identity);
    if (place.ok() || !EndIdlest()) return place;
  }
}

absl::StatusOr<std::unique_ptr<SessionTable::Place>> SessionTable::TakeFree(
    const Identity& identity) {
  std::unique_ptr<Place> place(new Place(*this));
  WINNOW_ASSIGN_OR_RETURN(place->count_, places_.Take(identity));
  WINNOW_ASSIGN_OR_RETURN(place->memory_,
                          engine_.host_memory().overhead.Take(identity, bytes_each_));
  return place;
}

bool SessionTable::EndIdlest() {
  absl::MutexLock lock(&mutex_);
  Place* idlest = nullptr;
  Clock::time_point since = engine_.options().now() - kLeastIdle;
  for (Place* place : occupied_) {
    if (const Clock::time_point own = place->idle_since_; own < since) idlest = place, since = own;
  }
  if (idlest == nullptr) return false;
  idlest->idle_since_ = Place::kBusy;
  idlest->end_();
  const auto gone = [&]()
                        ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !occupied_.contains(idlest); };
  mutex_.AwaitWithTimeout(absl::Condition(&gone), absl::Seconds(1));
  return true;
}

void SessionTable::Report() {
  (engine_.options().observer->*report_)(static_cast<int>(occupied_.size()));
}

}  // namespace winnow
