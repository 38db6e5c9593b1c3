#pragma once

#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "grpcpp/channel.h"
#include "winnow/wire.h"

namespace winnow::client {

using wire::Patience;

// A stream of messages, used by one call at a time. The calling thread drives it, so a call
// involves no other thread, and yet can be abandoned while it waits.
//
// An error is the transport's, and ends the session. UNAVAILABLE means that another may do better.
class Session {
 public:
  virtual ~Session() = default;

  virtual absl::Status Send(const v1::SessionRequest& request, const Patience& patience) = 0;
  virtual absl::Status Receive(v1::SessionResponse& response, const Patience& patience) = 0;
  // Whether a reply has begun to arrive, or the session has ended.
  virtual bool Readable() = 0;

  // Memory that the server can reach, if any.
  virtual std::span<std::byte> region() { return {}; }
  // Waits until the server needs the region only for the last message that was sent.
  virtual absl::Status Drain(const Patience& /*patience*/) { return absl::OkStatus(); }
};

// `client` is the name under which the server gives turns.
using OpenedSession = absl::StatusOr<std::unique_ptr<Session>>;
OpenedSession OpenGrpcSession(const std::shared_ptr<grpc::Channel>& channel,
                              const std::string& client, const Patience& patience);
OpenedSession OpenLaneSession(const std::shared_ptr<grpc::Channel>& channel,
                              const std::string& client, const Patience& patience);

}  // namespace winnow::client
