#include "server/engine/sequences.h"

#include <algorithm>

#include "server/engine/check.h"
#include "winnow/status.h"

namespace winnow {
namespace {

absl::Status CheckRoomFor(const State& state, const Tenant& tenant, int64_t count) {
  return CheckLimit("sequences", tenant.usage().sequences + count, state.options.max_sequences,
                    "max_sequences");
}

absl::Status CheckStarts(std::span<const int64_t> starts, const Layout& layout) {
  if (starts.empty()) return absl::OkStatus();
  WINNOW_RETURN_IF_ERROR(
      CheckRange("the length of starts", std::ssize(starts), layout.layers, layout.layers));
  const int most = layout.window > 0 ? kMaxTokens : 0;
  for (int i = 0; const int64_t start : starts) {
    if (start < 0 || start > most || start % kMaxBlockSize != 0) {
      return Invalid("starts[%d] is %d, and must be a multiple of %d from 0 to %d", i, start,
                     kMaxBlockSize, most);
    }
    ++i;
  }
  return absl::OkStatus();
}

absl::Status CheckCut(const SequenceState& sequence, int64_t length) {
  WINNOW_RETURN_IF_ERROR(CheckRange("length", length, 0, sequence.length()));
  for (const Layer& layer : sequence.layers) {
    const int shortest = layer.ShortestTruncation(sequence.cache->layout);
    if (length > 0 && length < std::min(shortest, layer.length())) {
      return Unready(
          "length is %d, and must be 0 or at least %d: the window has freed older tokens", length,
          shortest);
    }
  }
  return absl::OkStatus();
}

void CutTo(SequenceState& sequence, int64_t length) {
  for (Layer& layer : sequence.layers) {
    layer.Truncate(sequence.cache->layout, static_cast<int>(length));
  }
  // The pages that were just freed go to the reservation first.
  sequence.Reserve(sequence.reserved());
}

}  // namespace

absl::Status CheckBatch(const State& state, absl::string_view field, int64_t size) {
  if (size >= 0 && size <= state.options.max_batch) return absl::OkStatus();
  return Invalid("%s is %d, and must be from 0 to %d (--max_batch)", field, size,
                 state.options.max_batch);
}

absl::Status CheckDistinct(const Sequences& sequences) {
  absl::flat_hash_map<const SequenceState*, int> items(sequences.size());
  return CheckItems(static_cast<int>(sequences.size()), [&](int i) {
    const auto [first, is_new] = items.emplace(sequences[i].get(), i);
    if (is_new) return absl::OkStatus();
    return Invalid("its sequence is item %d's too, and may appear only once", first->second);
  });
}

absl::Status PoolIsFull(const CacheState& cache, int item, absl::string_view what) {
  return WithItemsAtFault(
      absl::ResourceExhaustedError(absl::StrFormat(
          "item %d: the pool is full: the pages for %s do not fit in %s%s", item, what,
          cache.memory.device.DescribeRoom(),
          cache.layout.hot_tokens == 0 ? "" : " and " + cache.memory.host.DescribeRoom())),
      {item});
}

absl::StatusOr<Sequences> CreateSequences(const State& state, Tenant& tenant,
                                          const NewSequences& request) {
  WINNOW_ASSIGN_OR_RETURN(const auto cache, tenant.FindCache(request.cache));
  WINNOW_RETURN_IF_ERROR(CheckBatch(state, "count", request.count));
  WINNOW_RETURN_IF_ERROR(CheckKey(request.idempotency_key));
  WINNOW_RETURN_IF_ERROR(CheckStarts(request.starts, cache->layout));
  WINNOW_ASSIGN_OR_RETURN(const Seconds lease, ChooseLease(request.lease_seconds, state.options));
  if (!tenant.handles.IsRetry(request.idempotency_key)) {
    if (state.draining()) {
      return absl::UnavailableError("the server is draining, and takes no new sequences");
    }
    WINNOW_RETURN_IF_ERROR(CheckRoomFor(state, tenant, request.count));
  }
  const Clock::time_point now = state.options.now();
  Sequences sequences(request.count);
  for (int i = 0; i < request.count; ++i) {
    sequences[i] = tenant.handles.AddOnce<SequenceState>(request.idempotency_key, i, now, [&] {
      auto sequence = std::make_shared<SequenceState>(cache, now);
      sequence->lease = lease;
      std::ranges::transform(request.starts, sequence->layers.begin(), [&](int64_t start) {
        return Layer(cache->layout, static_cast<int>(start));
      });
      return sequence;
    });
  }
  return sequences;
}

absl::StatusOr<Sequences> ForkSequences(const State& state, Tenant& tenant,
                                        std::span<const ForkItem> items,
                                        absl::string_view idempotency_key) {
  WINNOW_RETURN_IF_ERROR(CheckKey(idempotency_key));
  WINNOW_ASSIGN_OR_RETURN(const Sequences parents, UseSequences(state, tenant, items));
  WINNOW_RETURN_IF_ERROR(CheckItems(std::ssize(items), [&](int i) {
    return items[i].length ? CheckCut(*parents[i], *items[i].length) : absl::OkStatus();
  }));
  if (!tenant.handles.IsRetry(idempotency_key)) {
    WINNOW_RETURN_IF_ERROR(CheckRoomFor(state, tenant, std::ssize(items)));
  }
  const Clock::time_point now = state.options.now();
  Sequences forks(parents.size());
  for (int i = 0; i < std::ssize(items); ++i) {
    forks[i] = tenant.handles.AddOnce<SequenceState>(idempotency_key, i, now, [&] {
      auto fork = std::make_shared<SequenceState>(parents[i]->cache, now);
      fork->lease = parents[i]->lease;
      fork->layers = parents[i]->layers;
      if (items[i].length) CutTo(*fork, *items[i].length);
      return fork;
    });
  }
  return forks;
}

absl::StatusOr<Sequences> TruncateSequences(const State& state, const Tenant& tenant,
                                            std::span<const TruncationItem> items) {
  WINNOW_ASSIGN_OR_RETURN(Sequences sequences, UseSequences(state, tenant, items));
  WINNOW_RETURN_IF_ERROR(CheckDistinct(sequences));
  const auto is_repeat = [&](int i) { return items[i].serial == sequences[i]->truncation_serial; };
  WINNOW_RETURN_IF_ERROR(CheckItems(std::ssize(items), [&](int i) {
    if (items[i].serial == 0) return Invalid("serial is 0, and must be above 0");
    if (is_repeat(i)) return absl::OkStatus();
    if (items[i].serial <= sequences[i]->serial) {
      return Unready("serial is %d, and must be above the sequence's latest, %d", items[i].serial,
                     sequences[i]->serial);
    }
    return CheckCut(*sequences[i], items[i].length);
  }));
  for (int i = 0; i < std::ssize(items); ++i) {
    if (is_repeat(i)) continue;
    SequenceState& sequence = *sequences[i];
    CutTo(sequence, items[i].length);
    sequence.serial = sequence.truncation_serial = items[i].serial;
    std::ranges::fill(sequence.changes, SequenceState::Change{.serial = sequence.serial});
  }
  return sequences;
}

absl::Status ReserveSequences(const State& state, const Tenant& tenant,
                              std::span<const ReservationItem> items) {
  WINNOW_ASSIGN_OR_RETURN(const Sequences sequences, UseSequences(state, tenant, items));
  WINNOW_RETURN_IF_ERROR(CheckDistinct(sequences));
  WINNOW_RETURN_IF_ERROR(CheckItems(std::ssize(items), [&](int i) {
    return CheckRange("length", items[i].length, 0, kMaxTokens);
  }));
  // Nothing shrinks until all have grown, so that a refusal can be undone.
  std::vector<int> before;
  for (int i = 0; i < std::ssize(items); ++i) {
    before.push_back(sequences[i]->reserved());
    const auto length = static_cast<int>(items[i].length);
    if (length < before[i] || sequences[i]->Reserve(length)) continue;
    for (int j = i; j >= 0; --j) sequences[j]->Reserve(before[j]);
    return PoolIsFull(*sequences[i]->cache, i, absl::StrCat("a length of ", length));
  }
  for (int i = 0; i < std::ssize(items); ++i) {
    sequences[i]->Reserve(static_cast<int>(items[i].length));
  }
  return absl::OkStatus();
}

std::vector<int> RenewSequences(const State& state, const Tenant& tenant,
                                std::span<const absl::string_view> handles) {
  const Clock::time_point now = state.options.now();
  std::vector<int> lost;
  for (int i = 0; i < std::ssize(handles); ++i) {
    if (tenant.Use<Leased>(handles[i], now) == nullptr) lost.push_back(i);
  }
  return lost;
}

void ReleaseSequences(Tenant& tenant, std::span<const absl::string_view> handles) {
  for (const absl::string_view handle : handles) tenant.handles.Remove(handle);
}

}  // namespace winnow
