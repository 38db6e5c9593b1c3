#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "server/engine/quota.h"
#include "server/engine/region.h"

namespace winnow {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

struct Usage {
  int64_t total_bytes;
  int64_t free_bytes;
  int64_t pages;
  int64_t caches;
  int64_t sequences;
  int64_t stored;
  int64_t host_total_bytes;
  int64_t host_free_bytes;
};

// Hears what the engine does. Calls come from any thread, and must be quick.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void OnRequest(const std::string& /*method*/, absl::StatusCode, Seconds /*elapsed*/) {}
  virtual void OnLaunch(int /*requests*/, Seconds /*compute*/) {}
  virtual void OnAttention(int64_t /*bytes_read*/, int64_t /*dense_bytes*/) {}
  // Of a cache in host memory: blocks that were looked for among the hot ones, and all bytes that
  // came from the host.
  virtual void OnFetch(int64_t /*hits*/, int64_t /*misses*/, int64_t /*bytes*/) {}
  // What a sparse step truly kept of each query head's mass, and its output's relative error.
  virtual void OnAudit(std::span<const float> /*kept_mass*/, double /*output_error*/) {}
  virtual void OnAuditDropped() {}
  virtual void OnUsage(const Usage&) {}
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
  int max_batch = 4096;
  // Requests beyond this many, waiting or running, are refused.
  int max_queue = 1024;
  // And those that would bring the queue beyond this much host memory.
  int64_t max_queue_bytes = int64_t{32} << 30;
  // While others decode, a launch of long appends, prefills or reads may take as long as the device
  // takes to read this much.
  int64_t slice_bytes = 1 << 30;
  Seconds lease{60};
  Seconds max_lease{24 * 3600};
  // The share of sparse steps to repeat densely while the device is idle.
  double audit_rate = 0;

  std::function<Clock::time_point()> now = Clock::now;
  // May be null. Otherwise it must outlive the engine.
  Observer* observer = nullptr;
};

// What a transport knows about a call. A call that has started runs to its end regardless.
struct CallOptions {
  Clock::time_point deadline = Clock::time_point::max();
  // May be null. It is called from other threads while the caller waits.
  std::function<bool()> cancelled;
  // Calls with the same number share their turns.
  uint64_t client = 0;
  Region region;
  std::optional<uint64_t> output_offset;  // In the region.
  // What the request has taken of Engine::quota() while it arrived. May be null.
  Quota::Hold* hold = nullptr;
};

}  // namespace winnow
