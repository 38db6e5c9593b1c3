// The host memory that the server takes beside its pools and workspaces.
#pragma once

#include <cstdint>

#include "server/engine/options.h"

namespace winnow {

// Half of what the machine, the container and the process's own limit leave it now. The other half
// is for what is not counted, such as gRPC's buffers.
int64_t DefaultOverheadBytes();

struct HostMemory {
  explicit HostMemory(const EngineOptions& options)
      : max_request_bytes(options.max_request_bytes),
        queue({"bytes in the queue", "max_queue_size", options.max_queue_bytes, true}),
        overhead({"bytes of host memory", "max_overhead", options.max_overhead_bytes}) {}

  const int64_t max_request_bytes;
  Quota queue;     // Requests and their replies.
  Quota overhead;  // Those too, with sessions and what is known of sequences and stored objects.
};

// One request's part of it, from its first message until its reply has been sent.
class RequestMemory {
 public:
  RequestMemory(HostMemory& all, const Identity& identity)
      : max_request_bytes_(all.max_request_bytes),
        queue_(all.queue, identity),
        overhead_(all.overhead, identity) {}

  int64_t max_request_bytes() const { return max_request_bytes_; }
  int64_t bytes() const { return overhead_.amount(); }
  // Before that much more is allocated.
  absl::Status Add(int64_t bytes) {
    const absl::Status status = queue_.Add(bytes);
    return status.ok() ? overhead_.Add(bytes) : status;
  }

 private:
  int64_t max_request_bytes_;
  Quota::Hold queue_;
  Quota::Hold overhead_;
};

}  // namespace winnow
