#include <array>

#include "absl/strings/str_format.h"
#include "convert.h"
#include "visit.h"
#include "winnow/client.h"
#include "winnow/status_macros.h"

namespace winnow {

Sequence Sequence::Latest() const {
  client::Location latest = {core_, tracked_};
  for (client::Location next; (next = latest.tracked->destination()).tracked != nullptr;)
    latest = next;
  return {latest.core, latest.tracked};
}

// Each location keeps the next one alive.
const std::string& Sequence::handle() const { return Latest().tracked_->handle(); }
const std::string& Sequence::node() const { return Latest().core_->connection.address(); }
bool Sequence::draining() const { return Latest().core_->connection.draining; }

absl::StatusOr<SequenceInfo> Sequence::Describe() const {
  const client::Visit visit(*this);
  v1::SessionRequest call;
  call.mutable_describe_sequences()->add_sequences(visit.handle());
  WINNOW_ASSIGN_OR_RETURN(const auto reply, visit.Call(call));
  const v1::Sequence& state = reply.describe_sequences().sequences(0);
  visit[0].tracked->Update(state);
  return SequenceInfo{state.cache(),
                      {state.lengths().begin(), state.lengths().end()},
                      state.lease_seconds(),
                      state.reserved()};
}

absl::StatusOr<int64_t> Sequence::Length(int64_t layer) const {
  WINNOW_ASSIGN_OR_RETURN(const SequenceInfo info, Describe());
  if (layer >= 0 && layer < std::ssize(info.lengths)) return info.lengths[layer];
  return absl::InvalidArgumentError(
      absl::StrFormat("layer is %d, and must be from 0 to %d", layer, info.lengths.size() - 1));
}

absl::StatusOr<Sequence> Sequence::Fork(std::optional<int64_t> length) const {
  WINNOW_ASSIGN_OR_RETURN(const auto forks, Client(core_).Fork(std::array{Cut{*this, length}}));
  return forks.front();
}

absl::Status Sequence::Truncate(int64_t length) const {
  return Client(core_).Truncate(std::array{Cut{*this, length}});
}

absl::Status Sequence::Reserve(int64_t length) const {
  return Client(core_).Reserve(std::array{Cut{*this, length}});
}

// Any use renews the lease, and this one also fails as it should if the sequence is lost.
absl::Status Sequence::Renew() const { return Describe().status(); }

absl::Status Sequence::Release() const { return Client(core_).Release({this, 1}); }

absl::StatusOr<KeysAndValues> Sequence::Read(int64_t layer, int64_t start,
                                             std::optional<int64_t> stop) const {
  const client::Visit visit(*this);
  v1::SessionRequest call;
  v1::ReadSequenceRequest& request = *call.mutable_read_sequence();
  request.set_sequence(visit.handle());
  request.set_layer(layer);
  request.set_start(start);
  if (stop) request.set_stop(*stop);
  WINNOW_ASSIGN_OR_RETURN(auto reply, visit.Call(call));
  v1::ReadSequenceResponse& response = *reply.mutable_read_sequence();
  return KeysAndValues{client::Take(*response.mutable_k()),
                       client::TakeIfSet(*response.mutable_v())};
}

absl::StatusOr<Representations> Sequence::ReadRepresentations(int64_t layer) const {
  const client::Visit visit(*this);
  v1::SessionRequest call;
  call.mutable_read_representations()->set_sequence(visit.handle());
  call.mutable_read_representations()->set_layer(layer);
  WINNOW_ASSIGN_OR_RETURN(auto reply, visit.Call(call));
  v1::ReadRepresentationsResponse& response = *reply.mutable_read_representations();
  return Representations{.start = response.start(),
                         .means = client::TakeIfSet(*response.mutable_means()),
                         .signs = client::TakeIfSet(*response.mutable_signs()),
                         .magnitudes = client::TakeIfSet(*response.mutable_magnitudes()),
                         .minima = client::TakeIfSet(*response.mutable_minima()),
                         .maxima = client::TakeIfSet(*response.mutable_maxima())};
}

}  // namespace winnow
