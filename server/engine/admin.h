// Requests about the server as a whole.
#pragma once

#include "server/engine/state.h"
#include "winnow/v1/admin.pb.h"

namespace winnow {

absl::Status GetStatus(State&, const v1::GetStatusRequest&, v1::GetStatusResponse&);
absl::Status ListSequences(State&, const v1::ListSequencesRequest&, v1::ListSequencesResponse&);
absl::Status EvictSequences(State&, const v1::EvictSequencesRequest&, v1::EvictSequencesResponse&);
absl::Status Drain(State&, const v1::DrainRequest&, v1::DrainResponse&);

}  // namespace winnow
