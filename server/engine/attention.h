// The requests of AttentionService. A job refers to its arguments until it is done.
#pragma once

#include <memory>

#include "server/engine/job.h"
#include "winnow/v1/attention.pb.h"

namespace winnow {

std::unique_ptr<Job> Append(const v1::AppendRequest&, v1::AppendResponse&, const CallOptions&);
std::unique_ptr<Job> Attend(const v1::AttendRequest&, v1::AttendResponse&, const CallOptions&);
std::unique_ptr<Job> Step(const v1::StepRequest&, v1::StepResponse&, const CallOptions&);
std::unique_ptr<Job> Score(const v1::ScoreRequest&, v1::ScoreResponse&, const CallOptions&);

}  // namespace winnow
