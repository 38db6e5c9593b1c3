#include "server/engine/admin.h"

#include <algorithm>
#include <limits>

#include "absl/container/flat_hash_set.h"
#include "server/engine/requests/check.h"
#include "server/engine/sequences/caches.h"

namespace winnow {
namespace {

absl::Status CheckAdmin(const Identity& caller) {
  if (caller.admin) return absl::OkStatus();
  return absl::PermissionDeniedError("this call needs an admin's token");
}

// The most tokens for which a new sequence finds pages in this much of an account.
int64_t CountTokensThatFit(const CacheState& cache, const Account& account, int64_t free_bytes) {
  const Layout& layout = cache.layout;
  const Geometry& g = layout.geometry;
  const bool on_device = &account == &cache.memory.device;
  // What a layer takes of the account for each page of tokens.
  const int64_t unit =
      (on_device == (layout.hot_tokens == 0) ? account.Rounded(g.kv_page_bytes()) : 0) +
      (on_device ? account.Rounded(g.representation_page_bytes()) : 0);
  const int64_t units =
      std::min(account.arena().CountRoomFor(unit), free_bytes / unit) / layout.layers;
  // Tables, hot tokens and a reservation's margin come on top.
  int64_t bytes = 0;
  const int64_t longest = std::min<int64_t>(units, kMaxTokens / g.page_tokens);
  const Range tokens = {0, static_cast<int>(longest) * g.page_tokens};
  for (const auto& [kind, count] : Layer().CountWrites(layout, cache.memory, tokens, 1)) {
    if (kind.account == &account) bytes += count * account.Rounded(kind.bytes);
  }
  return std::max<int64_t>(0, units - (CeilDiv(bytes, unit) - longest)) * g.page_tokens;
}

class Filter {
 public:
  static absl::StatusOr<Filter> Create(const State& state, const Identity& caller,
                                       const SequenceFilter& conditions) {
    WINNOW_RETURN_IF_ERROR(CheckAdmin(caller));
    if (conditions.idle_seconds.value_or(0) >= 0) return Filter(conditions, state.options.now());
    return Invalid("idle_seconds is %g, and must be at least 0", *conditions.idle_seconds);
  }

  // The object, if it is a sequence that passes.
  const SequenceState* operator()(const std::string& tenant, const Leased& object) const {
    const auto* sequence = dynamic_cast<const SequenceState*>(&object);
    const bool passes = sequence != nullptr && (ids_.empty() || ids_.contains(sequence->id)) &&
                        (!conditions_.tenant || tenant == *conditions_.tenant) &&
                        (!conditions_.cache || sequence->cache->name == *conditions_.cache) &&
                        IdleSeconds(*sequence) >= conditions_.idle_seconds.value_or(0);
    return passes ? sequence : nullptr;
  }
  double IdleSeconds(const SequenceState& sequence) const {
    return Seconds(now_ - sequence.last_batch).count();
  }

 private:
  Filter(const SequenceFilter& conditions, Clock::time_point now)
      : conditions_(conditions), ids_(conditions.ids.begin(), conditions.ids.end()), now_(now) {}

  const SequenceFilter& conditions_;
  absl::flat_hash_set<absl::string_view> ids_;
  Clock::time_point now_;
};

}  // namespace

Usage UsageSeenBy(State& state, const Identity& caller) {
  const Tenant& tenant = state.TenantOf(caller);
  const Usage whole = caller.admin ? state.usage() : tenant.usage();
  Usage usable = whole;
  for (const auto& [name, cache] : tenant.caches) {
    const auto narrow = [&](Usage::Tier Usage::* tier, const Account& account,
                            int64_t token_bytes) {
      if (token_bytes == 0) return;
      const int64_t tokens = CountTokensThatFit(*cache, account, (whole.*tier).free_bytes);
      (usable.*tier).free_bytes = std::min((usable.*tier).free_bytes, tokens * token_bytes);
    };
    narrow(&Usage::device, tenant.memory.device, BytesPerToken(cache->layout));
    narrow(&Usage::host, tenant.memory.host, HostBytesPerToken(cache->layout));
  }
  return usable;
}

absl::StatusOr<std::vector<SequenceSummary>> ListSequences(const State& state,
                                                           const Identity& caller,
                                                           const SequenceFilter& conditions,
                                                           int64_t limit) {
  WINNOW_ASSIGN_OR_RETURN(const Filter filter, Filter::Create(state, caller, conditions));
  WINNOW_RETURN_IF_ERROR(CheckRange("limit", limit, 0, std::numeric_limits<int>::max()));
  std::vector<SequenceSummary> list;
  for (const auto& [name, tenant] : state.tenants) {
    tenant->handles.ForEach([&](const Leased& object) {
      const SequenceState* sequence = filter(name, object);
      if (sequence == nullptr) return;
      list.push_back({.id = sequence->id,
                      .tenant = name,
                      .cache = sequence->cache->name,
                      .tokens = sequence->length(),
                      .reserved = sequence->reserved(),
                      .idle_seconds = filter.IdleSeconds(*sequence),
                      .lease_seconds = sequence->lease.count()});
    });
  }
  std::ranges::sort(list, std::greater(), &SequenceSummary::tokens);
  if (limit > 0 && std::ssize(list) > limit) list.resize(limit);
  return list;
}

absl::StatusOr<int64_t> EvictSequences(State& state, const Identity& caller,
                                       const SequenceFilter& conditions) {
  WINNOW_ASSIGN_OR_RETURN(const Filter filter, Filter::Create(state, caller, conditions));
  if (conditions.ids.empty() && !conditions.tenant && !conditions.cache &&
      !conditions.idle_seconds) {
    return Invalid("filter is empty, and must have ids, a tenant, a cache or idle_seconds");
  }
  int64_t evicted = 0;
  for (const auto& [name, tenant] : state.tenants) {
    evicted += tenant->handles.RemoveIf(
        [&](const Leased& object) { return filter(name, object) != nullptr; });
  }
  return evicted;
}

absl::Status Drain(State& state, const Identity& caller, bool undo) {
  using enum Admission;
  WINNOW_RETURN_IF_ERROR(CheckAdmin(caller));
  Admission before = undo ? kDraining : kOpen;
  state.admission.compare_exchange_strong(before, undo ? kOpen : kDraining);
  if (undo && before == kClosing) return Unready("undo is set, and the server is shutting down");
  return absl::OkStatus();
}

}  // namespace winnow
