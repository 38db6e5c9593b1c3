#include "server/lane/tickets.h"

#include "winnow/lane.h"
#include "winnow/random.h"

namespace winnow {

absl::StatusOr<std::string> LaneTickets::Issue(const CallOptions& caller) {
  absl::MutexLock lock(&mutex_);
  Expire();
  if (open_ + std::ssize(issued_) >= places_) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("all %d shared-memory lanes are taken (--max_lanes)", places_));
  }
  std::string ticket = RandomHex(lane::kTicketBytes);
  issued_[ticket] = {caller, options_.now() + kLifetime};
  return ticket;
}

std::optional<CallOptions> LaneTickets::Redeem(const std::string& ticket) {
  absl::MutexLock lock(&mutex_);
  Expire();
  const auto issued = issued_.extract(ticket);
  if (!issued) return std::nullopt;
  options_.observer->OnLanes(++open_);
  return issued.mapped().caller;
}

void LaneTickets::Close() {
  absl::MutexLock lock(&mutex_);
  options_.observer->OnLanes(--open_);
}

void LaneTickets::Expire() {
  absl::erase_if(issued_,
                 [now = options_.now()](const auto& entry) { return entry.second.expiry < now; });
}

}  // namespace winnow
