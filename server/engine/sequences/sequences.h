// Requests about the lives of sequences. None needs the device, and only a reservation needs room
// in the pool. proto/winnow/v1/cache.proto explains the fields.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "server/engine/requests/check.h"
#include "server/engine/state.h"

namespace winnow {

using Sequences = std::vector<std::shared_ptr<SequenceState>>;

struct NewSequences {
  absl::string_view cache;
  int64_t count = 0;
  std::optional<double> lease_seconds;
  absl::string_view idempotency_key;
  std::span<const int64_t> starts;  // Per layer, or empty.
  std::span<const uint64_t> lineage;
  absl::string_view relative;  // From FindRelative(). It may have changed or gone since.
};

// The sequence that has most tokens in common with a lineage.
struct Relative {
  std::string handle;
  int common_tokens = 0;
};

struct ForkItem {
  absl::string_view sequence;
  std::optional<int64_t> length;
};

struct TruncationItem {
  absl::string_view sequence;
  int64_t length = 0;
  uint64_t serial = 0;
};

struct ReservationItem {
  absl::string_view sequence;
  int64_t length = 0;
};

Relative FindRelative(const Tenant& tenant, absl::string_view cache,
                      std::span<const uint64_t> lineage);
absl::StatusOr<Sequences> CreateSequences(const State& state, Tenant& tenant,
                                          const NewSequences& request);
absl::StatusOr<Sequences> ForkSequences(const State& state, Tenant& tenant,
                                        std::span<const ForkItem> items,
                                        absl::string_view idempotency_key, bool read_only);
absl::StatusOr<Sequences> TruncateSequences(const State& state, const Tenant& tenant,
                                            std::span<const TruncationItem> items);
absl::Status ReserveSequences(const State& state, const Tenant& tenant,
                              std::span<const ReservationItem> items);
// Takes stored objects too.
absl::Status ReleaseSequences(Tenant& tenant, std::span<const absl::string_view> handles,
                              std::span<const uint64_t> versions);

absl::Status CheckBatch(const State& state, absl::string_view field, int64_t size);

inline absl::string_view HandleOf(absl::string_view handle) { return handle; }
absl::string_view HandleOf(const auto& item) { return item.sequence; }

// The sequences that a batch's items name, whose leases this renews.
absl::StatusOr<Sequences> UseSequences(const State& state, const Tenant& tenant,
                                       const auto& items) {
  WINNOW_RETURN_IF_ERROR(CheckBatch(state, "the number of items", std::ssize(items)));
  const Clock::time_point now = state.options.now();
  Sequences sequences(items.size());
  WINNOW_RETURN_IF_ERROR(CheckItems(std::ssize(items), [&](int i) -> absl::Status {
    WINNOW_ASSIGN_OR_RETURN(sequences[i], tenant.UseSequence(HandleOf(items[i]), now));
    return absl::OkStatus();
  }));
  return sequences;
}

// The error for an item whose pages, for `what`, do not fit.
absl::Status PoolIsFull(const CacheState& cache, int item, absl::string_view what);

// That none appears twice.
absl::Status CheckDistinct(const Sequences& sequences);

}  // namespace winnow
