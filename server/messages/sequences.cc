// CacheService's methods about sequences.
#include "server/engine/sequences/sequences.h"

#include "server/engine/sequences/reads.h"
#include "server/messages/caches.h"
#include "server/messages/fields.h"

namespace winnow::messages {
namespace {

std::vector<absl::string_view> HandlesIn(const auto& request) {
  return {request.sequences().begin(), request.sequences().end()};
}

void Encode(const SequenceState& sequence, v1::Sequence& out) {
  out.set_handle(sequence.handle);
  out.set_cache(sequence.cache->name);
  for (const Layer& layer : sequence.layers) {
    out.add_lengths(layer.length());
    if (sequence.cache->layout.window > 0) out.add_starts(layer.first_stored());
  }
  out.set_serial(sequence.serial);
  out.set_lease_seconds(sequence.lease.count());
  out.set_reserved(sequence.reserved());
  out.set_version(sequence.version);
}

absl::Status ReplyWith(const absl::StatusOr<Sequences>& sequences, auto& response) {
  WINNOW_RETURN_IF_ERROR(sequences.status());
  for (const auto& sequence : *sequences) Encode(*sequence, *response.add_sequences());
  return absl::OkStatus();
}

absl::Status CreateSequences(Scheduler& scheduler, const v1::CreateSequencesRequest& request,
                             v1::CreateSequencesResponse& response, const CallOptions& call) {
  // A second job copies the relative, since only one that names it has it to itself.
  Relative relative;
  const auto find = [&](State& /*state*/, Tenant& tenant) {
    relative = FindRelative(tenant, request.cache(), View(request.lineage()));
    return absl::OkStatus();
  };
  if (!request.lineage().empty()) {
    WINNOW_RETURN_IF_ERROR(scheduler.Run(std::make_unique<ImmediateJob>(find), {}, call));
  }
  const NewSequences wanted = {
      .cache = request.cache(),
      .count = request.count(),
      .lease_seconds = If(request.has_lease_seconds(), request.lease_seconds()),
      .idempotency_key = request.idempotency_key(),
      .starts = View(request.starts()),
      .lineage = View(request.lineage()),
      .relative = relative.handle};
  const auto create = [&](State& state, Tenant& tenant) {
    const bool deleted =
        request.server_run() == state.boot && !tenant.caches.contains(request.cache());
    if (request.has_spec() && !deleted) {
      WINNOW_RETURN_IF_ERROR(
          DeclareCache({state, tenant, call}, request.cache(), request.spec()).status());
    }
    return ReplyWith(winnow::CreateSequences(state, tenant, wanted), response);
  };
  Scheduler::Sequences claimed;
  if (!relative.handle.empty()) claimed.emplace_back(relative.handle);
  return scheduler.Run(std::make_unique<ImmediateJob>(create), claimed, call);
}

absl::Status ForkSequences(const Scope& scope, const v1::ForkSequencesRequest& request,
                           v1::ForkSequencesResponse& response) {
  std::vector<ForkItem> items;
  for (const auto& item : request.items()) {
    items.push_back({item.sequence(), If(item.has_length(), item.length())});
  }
  return ReplyWith(winnow::ForkSequences(scope.state, scope.tenant, items,
                                         request.idempotency_key(), request.read_only()),
                   response);
}

absl::Status TruncateSequences(const Scope& scope, const v1::TruncateSequencesRequest& request,
                               v1::TruncateSequencesResponse& response) {
  std::vector<TruncationItem> items;
  for (const auto& item : request.items()) {
    items.push_back({item.sequence(), item.length(), item.serial()});
  }
  return ReplyWith(winnow::TruncateSequences(scope.state, scope.tenant, items), response);
}

absl::Status ReserveSequences(const Scope& scope, const v1::ReserveSequencesRequest& request,
                              v1::ReserveSequencesResponse& /*response*/) {
  std::vector<ReservationItem> items;
  for (const auto& item : request.items()) {
    items.push_back({item.sequence(), item.length()});
  }
  return winnow::ReserveSequences(scope.state, scope.tenant, items);
}

absl::Status RenewSequences(Engine& engine, const v1::RenewSequencesRequest& request,
                            v1::RenewSequencesResponse& response, const CallOptions& call) {
  for (const int i : engine.Renew(call.identity, HandlesIn(request))) response.add_lost(i);
  return absl::OkStatus();
}

absl::Status ReleaseSequences(const Scope& scope, const v1::ReleaseSequencesRequest& request,
                              v1::ReleaseSequencesResponse& /*response*/) {
  return winnow::ReleaseSequences(scope.tenant, HandlesIn(request), View(request.versions()));
}

absl::Status DescribeSequences(const Scope& scope, const v1::DescribeSequencesRequest& request,
                               v1::DescribeSequencesResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const Sequences sequences,
                          UseSequences(scope.state, scope.tenant, HandlesIn(request)));
  for (const auto& sequence : sequences) {
    v1::Sequence& out = *response.add_sequences();
    Encode(*sequence, out);
    if (!request.return_lineage()) continue;
    const std::vector<uint64_t>& marks = sequence->lineage.marks();
    WINNOW_RETURN_IF_ERROR(scope.call.memory->Add(std::ssize(marks) * int64_t{sizeof(uint64_t)}));
    out.mutable_lineage()->Assign(marks.begin(), marks.end());
  }
  return absl::OkStatus();
}

absl::Status ReadSequence(Scheduler& scheduler, const v1::ReadSequenceRequest& request,
                          v1::ReadSequenceResponse& response, const CallOptions& call) {
  KeysAndValues result;
  auto job = winnow::ReadSequence(request.sequence(), request.layer(), request.start(),
                                  If(request.has_stop(), request.stop()), result, *call.memory);
  WINNOW_RETURN_IF_ERROR(scheduler.Run(std::move(job), SequencesOf(request), call));
  Move(result.k, *response.mutable_k());
  if (result.v) Move(*result.v, *response.mutable_v());
  return absl::OkStatus();
}

absl::Status ReadRepresentations(Scheduler& scheduler,
                                 const v1::ReadRepresentationsRequest& request,
                                 v1::ReadRepresentationsResponse& response,
                                 const CallOptions& call) {
  Representations result;
  auto job = winnow::ReadRepresentations(request.sequence(), request.layer(), result, *call.memory);
  WINNOW_RETURN_IF_ERROR(scheduler.Run(std::move(job), SequencesOf(request), call));
  response.set_start(result.start);
  if (result.means) Move(*result.means, *response.mutable_means());
  if (result.signs) Move(*result.signs, *response.mutable_signs());
  if (result.magnitudes) Move(*result.magnitudes, *response.mutable_magnitudes());
  if (result.minima) Move(*result.minima, *response.mutable_minima());
  if (result.maxima) Move(*result.maxima, *response.mutable_maxima());
  return absl::OkStatus();
}

}  // namespace

std::vector<Method> SequenceMethods() {
  return {Staged(CreateSequences),      Immediate(ForkSequences), Immediate(TruncateSequences),
          Immediate(ReserveSequences),  Direct(RenewSequences),   Control(ReleaseSequences),
          Immediate(DescribeSequences), Staged(ReadSequence),     Staged(ReadRepresentations)};
}

}  // namespace winnow::messages
