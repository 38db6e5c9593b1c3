// The engine, as the transports see it: one that speaks the messages of proto/winnow/v1.
#pragma once

#include "absl/functional/function_ref.h"
#include "google/protobuf/message.h"
#include "server/engine/engine.h"
#include "winnow/v1/session.pb.h"

namespace winnow::messages {

// Whether such a request renews, frees, drains or only looks.
bool IsControl(const google::protobuf::Descriptor* request);

// Runs the request of any unary call, and blocks until it is done. `response` must be that call's,
// and empty; after an error its contents are unspecified.
absl::Status Execute(Engine& engine, const google::protobuf::Message& request,
                     google::protobuf::Message& response, const CallOptions& call = {});

// Waits for an Append's next part, which stays valid until the next call. Null follows the last.
using NextPartMessage = absl::FunctionRef<absl::StatusOr<const v1::Part*>()>;

// As Execute(), for an Append whose tokens are still arriving. After an error it reads no more.
absl::Status ExecuteInParts(Engine& engine, const v1::AppendRequest& request,
                            NextPartMessage next_part, const CallOptions& call);

}  // namespace winnow::messages
