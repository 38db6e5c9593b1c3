#pragma once

#include <array>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/notification.h"
#include "server/engine/scheduling/job.h"

namespace winnow {

// A job, and the thread that waits for it.
struct QueuedJob {
  std::unique_ptr<Job> job;
  std::vector<absl::string_view> sequences;  // Those that it must have to itself.
  const CallOptions& call;
  bool lengthy;
  Clock::time_point arrival;
  std::array<uint64_t, 2> parties = {absl::HashOf(call.identity.tenant), call.client};

  bool started = false;
  bool launched = false;
  bool staged = false;  // Or given up, if `status` is an error.
  int launches = 0;     // In flight.
  Seconds compute{};

  bool done = false;
  absl::Status status;
  // Wakes its thread: the job is done, or else the thread is to lead.
  absl::Notification wake;
};

// The jobs that are not done, and whose turn it is.
class JobQueue {
 public:
  void Add(QueuedJob& queued);
  // Takes out the jobs that are done.
  std::vector<QueuedJob*> Sweep();

  // In order of arrival.
  const std::vector<QueuedJob*>& jobs() const { return jobs_; }

  // Lists those that have more to stage, and share no sequence with an earlier one. The tenant that
  // has waited longest comes first, and of its clients the one that has.
  const std::vector<QueuedJob*>& Ready();
  // Sends its tenant and its client to the back.
  void NoteServed(const QueuedJob& queued);

 private:
  // A tenant or a client.
  struct Party {
    int jobs = 0;
    uint64_t turn = 0;
  };

  std::vector<QueuedJob*> jobs_;
  absl::flat_hash_map<uint64_t, Party> parties_;
  uint64_t turns_ = 0;

  // Kept for their memory.
  std::vector<QueuedJob*> ready_;
  absl::flat_hash_set<absl::string_view> claimed_;
};

}  // namespace winnow
