#pragma once

#include "absl/functional/function_ref.h"
#include "server/engine/scheduler.h"
#include "winnow/v1/session.pb.h"

namespace winnow {

// Waits for an Append's next part, which stays valid until the next call. Null follows the last.
using NextPart = absl::FunctionRef<absl::StatusOr<const v1::Part*>()>;

// Writes the parts to forks of the items' layers, which take the layers' places at the end. So
// nothing waits for a slow sender, and an append that breaks off leaves no trace.
absl::Status AppendInParts(Scheduler& scheduler, const v1::AppendRequest& request,
                           Scheduler::Sequences sequences, NextPart next_part,
                           const CallOptions& call);

}  // namespace winnow
