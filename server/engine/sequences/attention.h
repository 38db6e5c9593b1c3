// Requests that write to sequences and attend over them. A job refers to its arguments until it is
// done.
#pragma once

#include <memory>

#include "server/engine/requests/batch_request.h"
#include "server/engine/scheduling/job.h"
#include "winnow/results.h"

namespace winnow {

std::unique_ptr<Job> Append(const BatchRequest&, const CallOptions&);
// With an output_offset, these two leave the output's bytes in the call's region.
std::unique_ptr<Job> Attend(const BatchRequest&, AttentionResult&, const CallOptions&);
// The same for the server's own use: it is not counted, audited or learned from.
std::unique_ptr<Job> AttendUnseen(const BatchRequest& request, AttentionResult& result,
                                  const CallOptions& call);
std::unique_ptr<Job> Step(const BatchRequest&, AttentionResult&, const CallOptions&);
std::unique_ptr<Job> Score(const BatchRequest&, Scores&, const CallOptions&);

}  // namespace winnow
