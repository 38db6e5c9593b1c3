// A session's messages as gRPC carries them, without copying their payloads into Protobuf.
#pragma once

#include "absl/functional/function_ref.h"
#include "grpcpp/support/byte_buffer.h"
#include "winnow/wire.h"

namespace winnow::wire {

inline constexpr size_t kStreamRegionBytes = 3 << 20;

// As if `message` had this payload.
grpc::ByteBuffer Frame(const Message& message, const grpc::Slice& payload);

// Moves the payload to `region(bytes)`, unless it is too large for that. False if it is no request.
bool Unframe(grpc::ByteBuffer& frame, v1::SessionRequest& request,
             absl::FunctionRef<std::byte*(size_t)> region);

}  // namespace winnow::wire
