// AdminService's methods.
#include "server/engine/admin.h"

#include "server/engine/requests/check.h"
#include "server/messages/fields.h"
#include "server/messages/method.h"
#include "winnow/status_macros.h"
#include "winnow/v1/admin.pb.h"

namespace winnow::messages {
namespace {

absl::StatusOr<SequenceFilter> Decode(const v1::SequenceFilter& in) {
  // Leaving out a condition would evict more than was meant.
  if (const auto& unknown = v1::SequenceFilter::GetReflection()->GetUnknownFields(in);
      !unknown.empty()) {
    return Invalid("filter has field %d, which this server does not know",
                   unknown.field(0).number());
  }
  return SequenceFilter{.ids = {in.ids().begin(), in.ids().end()},
                        .tenant = If(in.has_tenant(), in.tenant()),
                        .cache = If(in.has_cache(), in.cache()),
                        .idle_seconds = If(in.has_idle_seconds(), in.idle_seconds())};
}

absl::Status GetStatus(const Scope& scope, const v1::GetStatusRequest& /*request*/,
                       v1::GetStatusResponse& response) {
  State& state = scope.state;
  const Usage usage = UsageSeenBy(state, scope.call.identity);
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
  response.set_allocated_bytes(usage.allocated_bytes);
  response.set_compute_seconds(usage.compute.count());
  response.set_sparse_read_bytes(usage.sparse.read);
  response.set_sparse_dense_bytes(usage.sparse.dense);
  response.set_draining(state.draining());
  response.set_max_tensor_bytes(state.options.max_tensor_bytes);
  response.set_max_request_bytes(state.options.max_request_bytes);
  return absl::OkStatus();
}

absl::Status ListSequences(const Scope& scope, const v1::ListSequencesRequest& request,
                           v1::ListSequencesResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const SequenceFilter filter, Decode(request.filter()));
  WINNOW_ASSIGN_OR_RETURN(const auto list, winnow::ListSequences(scope.state, scope.call.identity,
                                                                 filter, request.limit()));
  for (const SequenceSummary& summary : list) {
    v1::SequenceSummary& out = *response.add_sequences();
    out.set_id(summary.id);
    out.set_tenant(summary.tenant);
    out.set_cache(summary.cache);
    out.set_tokens(summary.tokens);
    out.set_reserved(summary.reserved);
    out.set_idle_seconds(summary.idle_seconds);
    out.set_lease_seconds(summary.lease_seconds);
  }
  return absl::OkStatus();
}

absl::Status EvictSequences(const Scope& scope, const v1::EvictSequencesRequest& request,
                            v1::EvictSequencesResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const SequenceFilter filter, Decode(request.filter()));
  WINNOW_ASSIGN_OR_RETURN(const int64_t evicted,
                          winnow::EvictSequences(scope.state, scope.call.identity, filter));
  response.set_evicted(evicted);
  return absl::OkStatus();
}

absl::Status Drain(Engine& engine, const v1::DrainRequest& request, v1::DrainResponse& /*response*/,
                   const CallOptions& call) {
  return engine.Drain(call.identity, request.undo());
}

}  // namespace

std::vector<Method> AdminMethods() {
  return {Control(GetStatus), Control(ListSequences), Control(EvictSequences), Direct(Drain)};
}

}  // namespace winnow::messages
