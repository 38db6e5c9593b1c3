#pragma once

#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "grpcpp/channel.h"
#include "winnow/wire.h"

namespace winnow::client {

using wire::Patience;

// A row of k and v is never longer than this, and any session takes a part of this size.
inline constexpr int64_t kSmallPartBytes = 2 << 20;

// A stream of messages, used by one call at a time. The calling thread drives it, so a call
// involves no other thread, and yet can be abandoned while it waits.
//
// An error is the transport's, and ends the session. UNAVAILABLE means that another may do better.
class Session {
 public:
  virtual ~Session() = default;

  // The server is to see the first `used` bytes of the region.
  virtual absl::Status Send(const v1::SessionRequest& request, size_t used,
                            const Patience& patience) = 0;
  virtual absl::Status Receive(v1::SessionResponse& response, const Patience& patience) = 0;
  // Whether a reply has begun to arrive, or the session has ended.
  virtual bool Readable() = 0;

  // Where the protocol's offsets point.
  virtual std::span<std::byte> region() = 0;
  // For a lane, the region's first byte, which keeps it mapped also once the session has ended.
  virtual std::shared_ptr<std::byte> ShareRegion() { return nullptr; }
  virtual int64_t part_bytes() const = 0;
  // Returns an offset in the region, where a part can be written while the one before it is on its
  // way.
  virtual absl::StatusOr<size_t> PlacePart(const Patience& patience) = 0;
};

// What every call to a server needs.
struct Endpoint {
  std::shared_ptr<grpc::Channel> channel;
  std::string client;  // The name under which the server gives turns.
  std::string token;
  std::chrono::duration<double> keepalive;
};

using OpenedSession = absl::StatusOr<std::unique_ptr<Session>>;
OpenedSession OpenGrpcSession(const Endpoint& endpoint, const Patience& patience);
OpenedSession OpenLaneSession(const Endpoint& endpoint, const Patience& patience);

}  // namespace winnow::client
