#include "server/lane/tickets.h"

#include "winnow/lane.h"
#include "winnow/random.h"
#include "winnow/status_macros.h"

namespace winnow {

absl::StatusOr<std::string> LaneTickets::Issue(const CallOptions& caller) {
  Expire();
  WINNOW_ASSIGN_OR_RETURN(auto place, lanes_.Take(caller.identity));
  std::string ticket = RandomHex(lane::kTicketBytes);
  absl::MutexLock lock(&mutex_);
  issued_[ticket] = {caller, std::move(place), options_.now() + kLifetime};
  return ticket;
}

std::optional<LaneTickets::Holder> LaneTickets::Redeem(const std::string& ticket) {
  Expire();
  absl::MutexLock lock(&mutex_);
  auto issued = issued_.extract(ticket);
  if (!issued) return std::nullopt;
  return std::move(issued.mapped());
}

void LaneTickets::Expire() {
  absl::MutexLock lock(&mutex_);
  absl::erase_if(issued_,
                 [now = options_.now()](const auto& entry) { return entry.second.expiry < now; });
}

}  // namespace winnow
