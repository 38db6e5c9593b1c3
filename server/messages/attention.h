#pragma once

#include "server/engine/batch_request.h"
#include "winnow/v1/attention.pb.h"

namespace winnow::messages {

// It refers to the message.
BatchRequest ViewAppend(const v1::AppendRequest& request);

}  // namespace winnow::messages
