#pragma once

#include <optional>

#include "absl/functional/function_ref.h"
#include "server/engine/requests/batch_request.h"
#include "server/engine/scheduling/scheduler.h"

namespace winnow {

// The next tokens of an append: their rows of k, and then those of v, in the call's region.
struct AppendPart {
  int64_t tokens;
  uint64_t offset;
};

// Waits for the next part, whose rows stay until the next call. None follows the last.
using NextPart = absl::FunctionRef<absl::StatusOr<std::optional<AppendPart>>()>;

// Writes the parts to forks of the items' layers, which take the layers' places at the end. So
// nothing waits for a slow sender, and an append that breaks off leaves no trace.
absl::Status AppendInParts(Scheduler& scheduler, const BatchRequest& request,
                           Scheduler::Sequences sequences, NextPart next_part,
                           const CallOptions& call);

}  // namespace winnow
