#include "server/engine/admin.h"

#include <algorithm>
#include <limits>

#include "absl/container/flat_hash_set.h"
#include "server/engine/check.h"

namespace winnow {
namespace {

absl::Status CheckAdmin(const State& state) {
  if (state.caller->admin) return absl::OkStatus();
  return absl::PermissionDeniedError("this call needs an admin's token");
}

class Filter {
 public:
  static absl::StatusOr<Filter> Create(const State& state, const v1::SequenceFilter& conditions) {
    WINNOW_RETURN_IF_ERROR(CheckAdmin(state));
    if (conditions.idle_seconds() >= 0) return Filter(conditions, state.options.now());
    return Invalid("idle_seconds is %g, and must be at least 0", conditions.idle_seconds());
  }

  // The object, if it is a sequence that passes.
  const Sequence* operator()(const std::string& tenant, const Leased& object) const {
    const auto* sequence = dynamic_cast<const Sequence*>(&object);
    const bool passes =
        sequence != nullptr && (ids_.empty() || ids_.contains(sequence->id)) &&
        (!conditions_.has_tenant() || tenant == conditions_.tenant()) &&
        (!conditions_.has_cache() || sequence->cache->name == conditions_.cache()) &&
        IdleSeconds(*sequence) >= conditions_.idle_seconds();
    return passes ? sequence : nullptr;
  }
  double IdleSeconds(const Sequence& sequence) const {
    return Seconds(now_ - sequence.last_batch).count();
  }

 private:
  Filter(const v1::SequenceFilter& conditions, Clock::time_point now)
      : conditions_(conditions),
        ids_(conditions.ids().begin(), conditions.ids().end()),
        now_(now) {}

  const v1::SequenceFilter& conditions_;
  absl::flat_hash_set<absl::string_view> ids_;
  Clock::time_point now_;
};

}  // namespace

absl::Status GetStatus(State& state, const v1::GetStatusRequest& /*request*/,
                       v1::GetStatusResponse& response) {
  const Usage usage = state.caller->admin ? state.usage() : state.tenant->usage();
  response.set_version(WINNOW_VERSION);
  response.set_device(state.backend.device());
  response.set_device_name(state.backend.device_name());
  response.set_total_bytes(usage.device.total_bytes);
  response.set_free_bytes(usage.device.free_bytes);
  response.set_pages_in_use(usage.device.pages + usage.host.pages);
  response.set_host_total_bytes(usage.host.total_bytes);
  response.set_host_free_bytes(usage.host.free_bytes);
  response.set_caches(usage.caches);
  response.set_sequences(usage.sequences);
  response.set_draining(state.draining());
  return absl::OkStatus();
}

absl::Status ListSequences(State& state, const v1::ListSequencesRequest& request,
                           v1::ListSequencesResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const Filter filter, Filter::Create(state, request.filter()));
  WINNOW_RETURN_IF_ERROR(CheckRange("limit", request.limit(), 0, std::numeric_limits<int>::max()));
  auto& list = *response.mutable_sequences();
  for (const auto& [name, tenant] : state.tenants) {
    tenant->handles.ForEach([&](const Leased& object) {
      const Sequence* sequence = filter(name, object);
      if (sequence == nullptr) return;
      v1::SequenceSummary& summary = *list.Add();
      summary.set_id(sequence->id);
      summary.set_tenant(name);
      summary.set_cache(sequence->cache->name);
      summary.set_tokens(sequence->length());
      summary.set_reserved(sequence->reserved());
      summary.set_idle_seconds(filter.IdleSeconds(*sequence));
      summary.set_lease_seconds(sequence->lease.count());
    });
  }
  std::sort(list.pointer_begin(), list.pointer_end(),
            [](const auto* a, const auto* b) { return a->tokens() > b->tokens(); });
  while (request.limit() > 0 && list.size() > request.limit()) list.RemoveLast();
  return absl::OkStatus();
}

absl::Status EvictSequences(State& state, const v1::EvictSequencesRequest& request,
                            v1::EvictSequencesResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const Filter filter, Filter::Create(state, request.filter()));
  if (request.filter().ByteSizeLong() == 0) {
    return Invalid("filter is empty, and must have ids, a tenant, a cache or idle_seconds");
  }
  int64_t evicted = 0;
  for (const auto& [name, tenant] : state.tenants) {
    evicted += tenant->handles.RemoveIf(
        [&](const Leased& object) { return filter(name, object) != nullptr; });
  }
  response.set_evicted(evicted);
  return absl::OkStatus();
}

absl::Status Drain(State& state, const v1::DrainRequest& request, v1::DrainResponse& /*response*/) {
  using enum Admission;
  WINNOW_RETURN_IF_ERROR(CheckAdmin(state));
  Admission before = request.undo() ? kDraining : kOpen;
  state.admission.compare_exchange_strong(before, request.undo() ? kOpen : kDraining);
  if (request.undo() && before == kClosing)
    return Unready("undo is set, and the server is shutting down");
  return absl::OkStatus();
}

}  // namespace winnow
