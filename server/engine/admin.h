// Requests about the server as a whole.
#pragma once

#include <vector>

#include "server/engine/state.h"
#include "winnow/admin.h"

namespace winnow {

// An admin sees the whole server, and others their own tenant's share. The free bytes are those
// that a new sequence could fill, in any of the caller's caches.
Usage UsageSeenBy(State& state, const Identity& caller);

// The rest need an admin. This lists the longest first, and all of them with a limit of 0.
absl::StatusOr<std::vector<SequenceSummary>> ListSequences(const State& state,
                                                           const Identity& caller,
                                                           const SequenceFilter& conditions,
                                                           int64_t limit);
// Returns how many.
absl::StatusOr<int64_t> EvictSequences(State& state, const Identity& caller,
                                       const SequenceFilter& conditions);
absl::Status Drain(State& state, const Identity& caller, bool undo);

}  // namespace winnow
