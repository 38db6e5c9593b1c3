#pragma once

#include "google/protobuf/message.h"
#include "server/engine/options.h"

namespace winnow::messages {

// Holds each of a request's tensors to the limits on rank and size. Their data need not be there.
absl::Status CheckTensorLimits(const google::protobuf::Message& request,
                               const EngineOptions& options);

}  // namespace winnow::messages
