#pragma once

#include "server/engine/options.h"
#include "server/engine/requests/batch_request.h"
#include "winnow/results.h"
#include "winnow/v1/attention.pb.h"

namespace winnow::messages {

Selection DecodeSelection(const v1::Selection& in);
// Takes the tensors' bytes.
void Move(AttentionResult& result, const CallOptions& call, v1::AttentionResult& out);

// These two refer to the message.
BatchRequest::Options DecodeOptions(const v1::AttentionOptions& in);
BatchRequest ViewAppend(const v1::AppendRequest& request);

}  // namespace winnow::messages
