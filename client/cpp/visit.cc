#include "visit.h"

#include "absl/strings/str_format.h"
#include "winnow/status_macros.h"

namespace winnow::client {

void Visit::Enter() {
  bool moved = false;
  for (size_t entered = 0; entered < locations_.size();) {
    Location& location = locations_[entered];
    if (location.tracked->Enter()) {
      ++entered;
      continue;
    }
    // Waiting while inside the others could deadlock with their moves.
    while (entered > 0) locations_[--entered].tracked->Leave();
    if (Location next = location.tracked->AwaitMove(); next.tracked != nullptr) {
      core_ = next.core;
      location = std::move(next);
      moved = true;
    }
  }
  for (int i = 0; moved && i < std::ssize(locations_); ++i) {
    const std::string& own = locations_[i].core->connection.address();
    if (own == core_->connection.address()) continue;
    status_.Update(WithItemsAtFault(
        absl::FailedPreconditionError(absl::StrFormat(
            "item %d: its sequence is at %s, and must be with the others, which have moved to %s",
            i, own, core_->connection.address())),
        {i}));
  }
}

Visit::~Visit() {
  for (const Location& location : locations_) location.tracked->Leave();
}

absl::StatusOr<v1::SessionResponse> Visit::Call(v1::SessionRequest& request) const {
  WINNOW_RETURN_IF_ERROR(status_);
  for (const Location& location : locations_) location.tracked->AwaitFlights();
  return core_->connection.Call(request);
}

}  // namespace winnow::client
