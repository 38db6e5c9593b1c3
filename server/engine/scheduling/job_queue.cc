#include "server/engine/scheduling/job_queue.h"

#include <algorithm>

namespace winnow {

void JobQueue::Add(QueuedJob& queued) {
  jobs_.push_back(&queued);
  for (const uint64_t name : queued.parties) {
    if (Party& party = parties_[name]; party.jobs++ == 0) party.turn = ++turns_;
  }
}

void JobQueue::NoteServed(const QueuedJob& queued) {
  for (const uint64_t name : queued.parties) parties_[name].turn = ++turns_;
}

std::vector<QueuedJob*> JobQueue::Sweep() {
  std::vector<QueuedJob*> done;
  std::erase_if(jobs_, [&](QueuedJob* queued) {
    if (!queued->done) return false;
    for (const uint64_t name : queued->parties) {
      if (--parties_[name].jobs == 0) parties_.erase(name);
    }
    done.push_back(queued);
    return true;
  });
  return done;
}

const std::vector<QueuedJob*>& JobQueue::Ready() {
  ready_.clear();
  claimed_.clear();
  const auto claimed = [&](absl::string_view sequence) { return claimed_.contains(sequence); };
  for (QueuedJob* queued : jobs_) {
    if (queued->done) continue;
    const auto& sequences = queued->sequences;
    if (!queued->staged && std::ranges::none_of(sequences, claimed)) ready_.push_back(queued);
    if (queued != jobs_.back()) claimed_.insert(sequences.begin(), sequences.end());
  }
  std::ranges::stable_sort(ready_, {}, [&](QueuedJob* one) {
    return std::pair(parties_[one->parties[0]].turn, parties_[one->parties[1]].turn);
  });
  return ready_;
}

}  // namespace winnow
