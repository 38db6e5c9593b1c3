#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "server/engine/requests/region.h"
#include "server/engine/tenants/quota.h"

namespace winnow {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// What attention has read, and what dense attention would have.
struct ReadBytes {
  int64_t read = 0;
  int64_t dense = 0;

  void operator+=(ReadBytes more) {
    read += more.read;
    dense += more.dense;
  }
};

struct Usage {
  struct Tier {
    int64_t total_bytes;
    int64_t free_bytes;
    int64_t pages;
  };

  Tier device;
  Tier host;
  int64_t caches = 0;
  int64_t sequences = 0;
  int64_t stored = 0;
  int64_t allocated_bytes = 0;  // Of the device's tier, in pages that front-ends number themselves.
  // These two count from the start.
  Seconds compute{};
  ReadBytes sparse;
};

// Hears what the engine does. Calls come from any thread, and must be quick.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void OnRequest(const std::string& /*method*/, absl::StatusCode, Seconds /*elapsed*/) {}
  // From a job's arrival until its first launch.
  virtual void OnQueued(Seconds /*elapsed*/) {}
  virtual void OnBatch(int /*sequences*/) {}
  virtual void OnLaunch(int /*requests*/, Seconds /*compute*/) {}
  // The second is the part of the first that is of queries with a budget.
  virtual void OnAttention(ReadBytes /*all*/, ReadBytes /*sparse*/) {}
  // Of a cache in host memory: tokens that were looked for among the hot ones, and all bytes that
  // came from the host.
  virtual void OnFetch(int64_t /*hits*/, int64_t /*misses*/, int64_t /*bytes*/) {}
  // What a sparse step truly kept of each query head's mass, and its output's relative error.
  virtual void OnAudit(std::span<const float> /*kept_mass*/, double /*output_error*/) {}
  virtual void OnAuditDropped() {}
  // These three come from the transports. The first is the time that a session's call spent
  // receiving the messages after its first, and sending its reply.
  virtual void OnTransfer(Seconds /*elapsed*/) {}
  virtual void OnStreams(int /*open*/) {}
  virtual void OnLanes(int /*open*/) {}
};

struct EngineOptions {
  // The pool that caches and operators share.
  int64_t memory_bytes = int64_t{8} << 30;
  // The pool of pinned memory for the keys and values of caches that ask for it.
  int64_t host_memory_bytes = 0;
  // Beside the pool, for each of the two launches in flight: its inputs, outputs and scratch.
  // Larger requests take more launches.
  int64_t workspace_bytes = 256 << 20;
  // The limit on the tensors of one request, and on those of its reply.
  int64_t max_request_bytes = int64_t{16} << 30;
  // The limit on one message, which a session's tensors need not fit in.
  int64_t max_message_bytes = int64_t{2} << 30;
  // The limits on each tensor that a request carries.
  int64_t max_tensor_bytes = int64_t{16} << 30;
  int max_tensor_rank = 8;
  int max_batch = 4096;
  // The limits on each tenant. The last two are its shares of the pools, where 0 is all.
  int max_caches = 1024;
  int max_sequences = 65536;
  int max_stored = 1 << 20;
  int64_t max_tenant_memory_bytes = 0;
  int64_t max_tenant_host_memory_bytes = 0;
  // Requests beyond this many, waiting or running, are refused.
  int max_queue = 1024;
  // And those that would bring the queue beyond this much host memory.
  int64_t max_queue_bytes = int64_t{32} << 30;
  // All host memory beside the pools and the workspaces. 0 is DefaultOverheadBytes().
  int64_t max_overhead_bytes = 0;
  // While others decode, a launch of lengthy jobs may take as long as the device takes to read this
  // much.
  int64_t slice_bytes = 1 << 30;
  Seconds lease{60};
  Seconds max_lease{24 * 3600};
  // A launch that takes longer is taken for hung.
  Seconds launch_timeout{120};
  // The share of sparse steps to repeat densely while the device is idle.
  double audit_rate = 0;

  std::function<Clock::time_point()> now = Clock::now;
  // May be null. Otherwise it must outlive the engine.
  Observer* observer = nullptr;

  absl::Status Check() const;
  // The same as slice_bytes for any other launch. A job that takes longer is lengthy.
  int64_t launch_bytes() const { return 16 * slice_bytes; }
  // As gRPC and Protobuf take it.
  int message_limit() const {
    return static_cast<int>(std::min<int64_t>({max_message_bytes, max_request_bytes, INT_MAX}));
  }
};

class RequestMemory;

// What a transport knows about a call. Once a call is cancelled or past its deadline, it is dropped
// if it has not started, and undone at its next slice if it is lengthy.
struct CallOptions {
  Clock::time_point deadline = Clock::time_point::max();
  // May be null. It is called from other threads while the caller waits.
  std::function<bool()> cancelled;
  // Calls with the same number share their turns.
  uint64_t client = 0;
  Identity identity;
  // May be null. Set once the caller's token no longer stands for that identity.
  std::shared_ptr<const std::atomic<bool>> revoked;
  Region region;
  std::optional<uint64_t> output_offset;  // In the region.
  // What the request has taken so far. messages::Execute() needs it.
  RequestMemory* memory = nullptr;
};

}  // namespace winnow
