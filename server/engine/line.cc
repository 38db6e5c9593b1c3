#include "server/engine/line.h"

#include <algorithm>

namespace winnow {

void Line::Add(Ticket& ticket) {
  tickets_.push_back(&ticket);
  for (const uint64_t name : ticket.parties) {
    if (Party& party = parties_[name]; party.tickets++ == 0) party.turn = ++turns_;
  }
}

void Line::NoteServed(const Ticket& ticket) {
  for (const uint64_t name : ticket.parties) parties_[name].turn = ++turns_;
}

std::vector<Ticket*> Line::Sweep() {
  std::vector<Ticket*> done;
  std::erase_if(tickets_, [&](Ticket* ticket) {
    if (!ticket->done) return false;
    for (const uint64_t name : ticket->parties) {
      if (--parties_[name].tickets == 0) parties_.erase(name);
    }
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
  std::ranges::stable_sort(ready_, {}, [&](Ticket* one) {
    return std::pair(parties_[one->parties[0]].turn, parties_[one->parties[1]].turn);
  });
  return ready_;
}

}  // namespace winnow
