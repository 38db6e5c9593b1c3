#include "server/engine/options.h"

#include "server/engine/requests/check.h"

namespace winnow {

absl::Status EngineOptions::Check() const {
  constexpr int64_t kMiB = 1 << 20;
  constexpr int64_t kMost = int64_t{1} << 46;
  const struct {
    const char* name;
    int64_t value;
    int64_t least;
    int64_t most = kMost;
  } ranges[] = {
      {"memory, in bytes,", memory_bytes, kMiB},
      {"host_memory, in bytes,", host_memory_bytes, host_memory_bytes == 0 ? 0 : kMiB},
      // The least holds one token of the widest cache.
      {"workspace, in bytes,", workspace_bytes, 16 * kMiB},
      {"max_request_size, in bytes,", max_request_bytes, 4 * kMiB},
      {"max_message_size, in bytes,", max_message_bytes, 4 * kMiB, 2048 * kMiB},
      {"max_tensor_size, in bytes,", max_tensor_bytes, 1},
      {"max_tensor_rank", max_tensor_rank, 3, kMaxRank},
      {"max_batch", max_batch, 1, kMiB},
      {"max_caches", max_caches, 1, INT_MAX},
      {"max_sequences", max_sequences, 1, INT_MAX},
      {"max_stored", max_stored, 1, INT_MAX},
      {"max_tenant_memory, in bytes,", max_tenant_memory_bytes, 0},
      {"max_tenant_host_memory, in bytes,", max_tenant_host_memory_bytes, 0},
      {"max_queue", max_queue, 1, kMiB},
      {"max_queue_size, in bytes,", max_queue_bytes, kMiB},
      {"max_overhead, in bytes,", max_overhead_bytes, max_overhead_bytes == 0 ? 0 : 16 * kMiB},
      {"slice, in bytes,", slice_bytes, kMiB},
  };
  for (const auto& [name, value, least, most] : ranges) {
    WINNOW_RETURN_IF_ERROR(CheckRange(name, value, least, most));
  }
  if (!(audit_rate >= 0 && audit_rate <= 1)) {
    return Invalid("audit_rate is %g, and must be from 0 to 1", audit_rate);
  }
  if (launch_timeout <= Seconds(0)) {
    return Invalid("launch_timeout is %g seconds, and must be above 0", launch_timeout.count());
  }
  if (lease > Seconds(0) && lease <= max_lease) return absl::OkStatus();
  return Invalid("lease is %g seconds, and must be above 0 and at most max_lease, %g",
                 lease.count(), max_lease.count());
}

}  // namespace winnow
