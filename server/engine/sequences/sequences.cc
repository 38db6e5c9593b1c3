#include "server/engine/sequences/sequences.h"

#include <algorithm>

#include "server/engine/requests/check.h"
#include "winnow/status.h"

namespace winnow {
namespace {

absl::Status CheckRoomFor(const State& state, const Tenant& tenant, int64_t count) {
  return CheckLimit("sequences", tenant.usage().sequences + count, state.options.max_sequences,
                    "max_sequences");
}

// What a sequence takes of host memory, if it starts as a copy of `parent`, which may be null.
int64_t HostBytesOf(const CacheState& cache, const SequenceState* parent) {
  int64_t bytes = SequenceState::HostBytes(cache.layout);
  if (parent == nullptr) return bytes;
  for (const Layer& layer : parent->layers) bytes += layer.host_bytes();
  return bytes + parent->length() / Lineage::kStretchTokens * int64_t{sizeof(uint64_t)};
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

// A read-only copy is soon gone, and leaves its parent as it was.
void CopyInto(SequenceState& copy, SequenceState& parent, std::optional<int64_t> length) {
  const Layout& layout = parent.cache->layout;
  const bool lasting = !copy.read_only;
  if (lasting && layout.window == 0) parent.lineage.Extend(parent.whole_length());
  for (size_t i = 0; lasting && parent.reserved() > 0 && i < parent.layers.size(); ++i) {
    int& shared_from = parent.reserved_pages[i].shared_from;
    shared_from = std::min(shared_from, parent.layers[i].FirstUnshared(layout));
  }
  copy.layers = parent.layers;
  copy.lineage = parent.lineage;
  if (length) copy.Cut(static_cast<int>(*length));
  if (lasting && parent.reserved() > 0) parent.Reserve(parent.reserved());
}

int CountCommon(const SequenceState& sequence, std::span<const uint64_t> lineage) {
  return sequence.lineage.CountCommon(lineage, sequence.whole_length());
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

Relative FindRelative(const Tenant& tenant, absl::string_view cache,
                      std::span<const uint64_t> lineage) {
  Relative closest;
  tenant.handles.ForEach([&](const Leased& object) {
    const auto* sequence = dynamic_cast<const SequenceState*>(&object);
    if (sequence == nullptr || sequence->read_only || sequence->cache->name != cache) return;
    if (const int common = CountCommon(*sequence, lineage); common > closest.common_tokens) {
      closest = {sequence->handle, common};
    }
  });
  return closest;
}

absl::StatusOr<Sequences> CreateSequences(const State& state, Tenant& tenant,
                                          const NewSequences& request) {
  WINNOW_ASSIGN_OR_RETURN(const auto cache, tenant.FindCache(request.cache));
  WINNOW_RETURN_IF_ERROR(CheckBatch(state, "count", request.count));
  WINNOW_RETURN_IF_ERROR(CheckKey(request.idempotency_key));
  WINNOW_RETURN_IF_ERROR(CheckStarts(request.starts, cache->layout));
  WINNOW_RETURN_IF_ERROR(
      CheckRange("the length of lineage", std::ssize(request.lineage), 0,
                 cache->layout.window > 0 ? 0 : kMaxTokens / Lineage::kStretchTokens));
  WINNOW_ASSIGN_OR_RETURN(const Seconds lease, ChooseLease(request.lease_seconds, state.options));
  auto relative = tenant.handles.Find<SequenceState>(request.relative);
  if (relative != nullptr && relative->cache != cache) relative = nullptr;

  std::vector<Quota::Hold> overheads(request.count);
  if (!tenant.handles.IsRetry(request.idempotency_key)) {
    if (state.draining()) {
      return absl::UnavailableError("the server is draining, and takes no new sequences");
    }
    WINNOW_RETURN_IF_ERROR(CheckRoomFor(state, tenant, request.count));
    const auto bytes = HostBytesOf(*cache, relative.get()) + request.lineage.size_bytes();
    for (Quota::Hold& overhead : overheads) {
      WINNOW_ASSIGN_OR_RETURN(overhead, state.host_memory.overhead.Take(tenant.identity, bytes));
    }
  }
  const Clock::time_point now = state.options.now();
  Sequences sequences(request.count);
  for (int i = 0; i < request.count; ++i) {
    sequences[i] = tenant.handles.AddOnce<SequenceState>(request.idempotency_key, i, now, [&] {
      auto sequence = std::make_shared<SequenceState>(cache, now);
      sequence->lease = lease;
      sequence->overhead = std::move(overheads[i]);
      std::ranges::transform(request.starts, sequence->layers.begin(), [&](int64_t start) {
        return Layer(cache->layout, static_cast<int>(start));
      });
      if (relative != nullptr) {
        CopyInto(*sequence, *relative, CountCommon(*relative, request.lineage));
      }
      sequence->lineage = Lineage(request.lineage);
      return sequence;
    });
  }
  return sequences;
}

absl::StatusOr<Sequences> ForkSequences(const State& state, Tenant& tenant,
                                        std::span<const ForkItem> items,
                                        absl::string_view idempotency_key, bool read_only) {
  WINNOW_RETURN_IF_ERROR(CheckKey(idempotency_key));
  WINNOW_ASSIGN_OR_RETURN(const Sequences parents, UseSequences(state, tenant, items));
  WINNOW_RETURN_IF_ERROR(CheckItems(std::ssize(items), [&](int i) {
    return items[i].length ? CheckCut(*parents[i], *items[i].length) : absl::OkStatus();
  }));
  std::vector<Quota::Hold> overheads(parents.size());
  if (!tenant.handles.IsRetry(idempotency_key)) {
    if (!read_only) WINNOW_RETURN_IF_ERROR(CheckRoomFor(state, tenant, std::ssize(items)));
    for (size_t i = 0; i < parents.size(); ++i) {
      const int64_t bytes = HostBytesOf(*parents[i]->cache, parents[i].get());
      WINNOW_ASSIGN_OR_RETURN(overheads[i],
                              state.host_memory.overhead.Take(tenant.identity, bytes));
    }
  }
  const Clock::time_point now = state.options.now();
  Sequences forks(parents.size());
  for (int i = 0; i < std::ssize(items); ++i) {
    forks[i] = tenant.handles.AddOnce<SequenceState>(idempotency_key, i, now, [&] {
      auto fork = std::make_shared<SequenceState>(parents[i]->cache, now);
      fork->lease = parents[i]->lease;
      fork->overhead = std::move(overheads[i]);
      fork->read_only = read_only;
      CopyInto(*fork, *parents[i], items[i].length);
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
    if (is_repeat(i) || sequences[i]->PrepareCut(static_cast<int>(items[i].length))) continue;
    for (int j = i; j >= 0; --j) sequences[j]->Reserve(sequences[j]->reserved());
    return PoolIsFull(*sequences[i]->cache, i, "its reservation, without those that forks share,");
  }
  for (int i = 0; i < std::ssize(items); ++i) {
    if (is_repeat(i)) continue;
    SequenceState& sequence = *sequences[i];
    sequence.Cut(static_cast<int>(items[i].length));
    ++sequence.version;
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

absl::Status ReleaseSequences(Tenant& tenant, std::span<const absl::string_view> handles,
                              std::span<const uint64_t> versions) {
  if (!versions.empty()) {
    WINNOW_RETURN_IF_ERROR(CheckRange("the length of versions", std::ssize(versions),
                                      std::ssize(handles), std::ssize(handles)));
  }
  WINNOW_RETURN_IF_ERROR(CheckItems(std::ssize(versions), [&](int i) {
    const auto sequence = tenant.handles.Find<SequenceState>(handles[i]);
    if (sequence == nullptr || sequence->version == versions[i]) return absl::OkStatus();
    return Unready("its version is %d, and must be %d", sequence->version, versions[i]);
  }));
  for (const absl::string_view handle : handles) tenant.handles.Remove(handle);
  return absl::OkStatus();
}

}  // namespace winnow
