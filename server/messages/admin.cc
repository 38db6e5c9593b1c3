// AdminService's methods.
#include "server/engine/admin.h"

#include "server/messages/fields.h"
#include "server/messages/method.h"
#include "winnow/status_macros.h"
#include "winnow/v1/admin.pb.h"

namespace winnow::messages {
namespace {

// As Immediate(), for a handler that needs to know who is calling.
template <typename Request, typename Response>
Method Admin(absl::Status (*handle)(State&, const Identity&, const Request&, Response&)) {
  return MethodOf<Request, Response>(
      [=](Scheduler& scheduler, const Request& request, Response& response, const auto& call) {
        const auto work = [&](State& state, Tenant& /*tenant*/) {
          return handle(state, call.identity, request, response);
        };
        return scheduler.Run(std::make_unique<ImmediateJob>(work), {}, call);
      });
}

SequenceFilter Decode(const v1::SequenceFilter& in) {
  return {.ids = {in.ids().begin(), in.ids().end()},
          .tenant = If(in.has_tenant(), in.tenant()),
          .cache = If(in.has_cache(), in.cache()),
          .idle_seconds = If(in.has_idle_seconds(), in.idle_seconds())};
}

absl::Status GetStatus(State& state, const Identity& caller,
                       const v1::GetStatusRequest& /*request*/, v1::GetStatusResponse& response) {
  const Usage usage = UsageSeenBy(state, caller);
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

absl::Status ListSequences(State& state, const Identity& caller,
                           const v1::ListSequencesRequest& request,
                           v1::ListSequencesResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(
      const auto list,
      winnow::ListSequences(state, caller, Decode(request.filter()), request.limit()));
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

absl::Status EvictSequences(State& state, const Identity& caller,
                            const v1::EvictSequencesRequest& request,
                            v1::EvictSequencesResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const int64_t evicted,
                          winnow::EvictSequences(state, caller, Decode(request.filter())));
  response.set_evicted(evicted);
  return absl::OkStatus();
}

absl::Status Drain(State& state, const Identity& caller, const v1::DrainRequest& request,
                   v1::DrainResponse& /*response*/) {
  return winnow::Drain(state, caller, request.undo());
}

}  // namespace

std::vector<Method> AdminMethods() {
  return {Admin(GetStatus), Admin(ListSequences), Admin(EvictSequences), Admin(Drain)};
}

}  // namespace winnow::messages
