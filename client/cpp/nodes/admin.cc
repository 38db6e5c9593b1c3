// Client's calls on the servers as a whole.
#include "absl/strings/str_format.h"
#include "nodes/fleet.h"
#include "winnow/client.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

// What the caller is done with should not show in the answer.
v1::SessionRequest StatusRequest(client::Fleet& fleet) {
  for (const auto& server : fleet.nodes()) {
    server->leases.AwaitDropped(client::Effort::kQuick).IgnoreError();
  }
  v1::SessionRequest call;
  call.mutable_get_status();
  return call;
}

ServerStatus SumOf(std::span<const client::Answer> answers) {
  const v1::GetStatusResponse& first = answers.front().reply->get_status();
  ServerStatus sum = {.version = first.version(),
                      .device = first.device(),
                      .device_name = first.device_name(),
                      .draining = true};
  for (const client::Answer& answer : answers) {
    const v1::GetStatusResponse& one = answer.reply->get_status();
    sum.total_bytes += one.total_bytes();
    sum.free_bytes += one.free_bytes();
    sum.pages_in_use += one.pages_in_use();
    sum.caches = std::max(sum.caches, one.caches());
    sum.sequences += one.sequences();
    sum.host_total_bytes += one.host_total_bytes();
    sum.host_free_bytes += one.host_free_bytes();
    sum.allocated_bytes += one.allocated_bytes();
    sum.compute_seconds += one.compute_seconds();
    sum.sparse_read_bytes += one.sparse_read_bytes();
    sum.sparse_dense_bytes += one.sparse_dense_bytes();
    sum.draining &= one.draining();
  }
  return sum;
}

void EncodeFilter(const SequenceFilter& filter, v1::SequenceFilter& out) {
  out.mutable_ids()->Assign(filter.ids.begin(), filter.ids.end());
  if (filter.tenant) out.set_tenant(*filter.tenant);
  if (filter.cache) out.set_cache(*filter.cache);
  if (filter.idle_seconds) out.set_idle_seconds(*filter.idle_seconds);
}

}  // namespace

absl::StatusOr<ServerStatus> Client::Status() const {
  WINNOW_ASSIGN_OR_RETURN(const auto answers,
                          fleet_->AskAny(StatusRequest(*fleet_), client::Effort::kQuick));
  return SumOf(answers);
}

absl::StatusOr<std::vector<Node>> Client::Nodes() const {
  std::vector<Node> nodes;
  for (const client::Answer& answer : fleet_->AskAll(StatusRequest(*fleet_))) {
    const absl::Status& error = answer.reply.status();
    if (absl::IsCancelled(error) || absl::IsFailedPrecondition(error)) return error;
    nodes.push_back({answer.server->connection->address(), {}, std::string(error.message())});
    if (error.ok()) nodes.back().status = SumOf({&answer, 1});
  }
  return nodes;
}

absl::StatusOr<std::vector<SequenceSummary>> Client::ListSequences(const SequenceFilter& filter,
                                                                   int64_t limit) const {
  v1::SessionRequest call;
  EncodeFilter(filter, *call.mutable_list_sequences()->mutable_filter());
  call.mutable_list_sequences()->set_limit(limit);
  WINNOW_ASSIGN_OR_RETURN(const auto answers, fleet_->AskAny(call));
  std::vector<SequenceSummary> list;
  for (const auto& [server, reply] : answers) {
    for (const v1::SequenceSummary& one : reply->list_sequences().sequences()) {
      list.push_back({one.id(), server->connection->address(), one.tenant(), one.cache(),
                      one.tokens(), one.reserved(), one.idle_seconds(), one.lease_seconds()});
    }
  }
  std::ranges::stable_sort(list, std::greater(), &SequenceSummary::tokens);
  if (limit > 0 && std::ssize(list) > limit) list.resize(limit);
  return list;
}

absl::StatusOr<int64_t> Client::Evict(const SequenceFilter& filter) const {
  v1::SessionRequest call;
  EncodeFilter(filter, *call.mutable_evict_sequences()->mutable_filter());
  WINNOW_ASSIGN_OR_RETURN(const auto answers, fleet_->AskAny(call));
  int64_t evicted = 0;
  for (const client::Answer& answer : answers) evicted += answer.reply->evict_sequences().evicted();
  return evicted;
}

absl::Status Client::Drain(bool undo) const {
  const auto nodes = fleet_->nodes();
  if (nodes.size() > 1) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the client has %d nodes, and must have only the one to drain", nodes.size()));
  }
  v1::SessionRequest call;
  call.mutable_drain()->set_undo(undo);
  return nodes.front()->connection->Call(call).status();
}

}  // namespace winnow
