#include "server/engine/line.h"

#include <algorithm>

namespace winnow {

void Line::Add(Ticket& ticket) {
  tickets_.push_back(&ticket);
  if (clients_[ticket.call.client].tickets++ == 0) NoteServed(ticket);
}

std::vector<Ticket*> Line::Sweep() {
  std::vector<Ticket*> done;
  std::erase_if(tickets_, [&](Ticket* ticket) {
    if (!ticket->done) return false;
    if (--clients_[ticket->call.client].tickets == 0) clients_.erase(ticket->call.client);
    done.push_back(ticket);
    return true;
  });
  return done;
}

const std::vector<Ticket*>& Line::Ready() {
  ready_.clear();
  claimed_.clear();
  const auto claimed = [&](absl::string_view sequence) { return claimed_.contains(sequence); };
  for (Ticket* ticket : tickets_) {
    if (ticket->done) continue;
    const auto& sequences = ticket->sequences;
    if (!ticket->staged && std::ranges::none_of(sequences, claimed)) ready_.push_back(ticket);
    if (ticket != tickets_.back()) claimed_.insert(sequences.begin(), sequences.end());
  }
  std::ranges::stable_sort(ready_, {},
                           [&](Ticket* one) { return clients_[one->call.client].turn; });
  return ready_;
}

}  // namespace winnow
