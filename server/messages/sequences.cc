// CacheService's methods about sequences.
#include "server/engine/sequences.h"

#include "server/engine/reads.h"
#include "server/messages/fields.h"
#include "server/messages/method.h"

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
}

absl::Status ReplyWith(const absl::StatusOr<Sequences>& sequences, auto& response) {
  WINNOW_RETURN_IF_ERROR(sequences.status());
  for (const auto& sequence : *sequences) Encode(*sequence, *response.add_sequences());
  return absl::OkStatus();
}

absl::Status CreateSequences(State& state, Tenant& tenant,
                             const v1::CreateSequencesRequest& request,
                             v1::CreateSequencesResponse& response) {
  const NewSequences wanted = {
      .cache = request.cache(),
      .count = request.count(),
      .lease_seconds = If(request.has_lease_seconds(), request.lease_seconds()),
      .idempotency_key = request.idempotency_key(),
      .starts = View(request.starts())};
  return ReplyWith(winnow::CreateSequences(state, tenant, wanted), response);
}

absl::Status ForkSequences(State& state, Tenant& tenant, const v1::ForkSequencesRequest& request,
                           v1::ForkSequencesResponse& response) {
  std::vector<ForkItem> items;
  for (const auto& item : request.items()) {
    items.push_back({item.sequence(), If(item.has_length(), item.length())});
  }
  return ReplyWith(winnow::ForkSequences(state, tenant, items, request.idempotency_key()),
                   response);
}

absl::Status TruncateSequences(State& state, Tenant& tenant,
                               const v1::TruncateSequencesRequest& request,
                               v1::TruncateSequencesResponse& response) {
  std::vector<TruncationItem> items;
  for (const auto& item : request.items()) {
    items.push_back({item.sequence(), item.length(), item.serial()});
  }
  return ReplyWith(winnow::TruncateSequences(state, tenant, items), response);
}

absl::Status ReserveSequences(State& state, Tenant& tenant,
                              const v1::ReserveSequencesRequest& request,
                              v1::ReserveSequencesResponse& /*response*/) {
  std::vector<ReservationItem> items;
  for (const auto& item : request.items()) {
    items.push_back({item.sequence(), item.length()});
  }
  return winnow::ReserveSequences(state, tenant, items);
}

absl::Status RenewSequences(State& state, Tenant& tenant, const v1::RenewSequencesRequest& request,
                            v1::RenewSequencesResponse& response) {
  for (const int i : winnow::RenewSequences(state, tenant, HandlesIn(request))) {
    response.add_lost(i);
  }
  return absl::OkStatus();
}

absl::Status ReleaseSequences(State& /*state*/, Tenant& tenant,
                              const v1::ReleaseSequencesRequest& request,
                              v1::ReleaseSequencesResponse& /*response*/) {
  winnow::ReleaseSequences(tenant, HandlesIn(request));
  return absl::OkStatus();
}

absl::Status DescribeSequences(State& state, Tenant& tenant,
                               const v1::DescribeSequencesRequest& request,
                               v1::DescribeSequencesResponse& response) {
  return ReplyWith(UseSequences(state, tenant, HandlesIn(request)), response);
}

absl::Status ReadSequence(Scheduler& scheduler, const v1::ReadSequenceRequest& request,
                          v1::ReadSequenceResponse& response, const CallOptions& call) {
  KeysAndValues result;
  auto job = winnow::ReadSequence(request.sequence(), request.layer(), request.start(),
                                  If(request.has_stop(), request.stop()), result);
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
  auto job = winnow::ReadRepresentations(request.sequence(), request.layer(), result);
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
  return {Immediate(CreateSequences),   Immediate(ForkSequences),  Immediate(TruncateSequences),
          Immediate(ReserveSequences),  Immediate(RenewSequences), Immediate(ReleaseSequences),
          Immediate(DescribeSequences), Staged(ReadSequence),      Staged(ReadRepresentations)};
}

}  // namespace winnow::messages
