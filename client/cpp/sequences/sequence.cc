#include <array>

#include "absl/strings/str_format.h"
#include "sequences/batch.h"
#include "transport/convert.h"
#include "winnow/client.h"
#include "winnow/status_macros.h"

namespace winnow {

using client::Batch;
using client::RemoteSequence;

// Each place that it has moved from keeps the next one alive.
const std::string& Sequence::handle() const { return RemoteSequence::Latest(remote_)->handle(); }

const std::string& Sequence::node() const {
  return RemoteSequence::Latest(remote_)->server()->connection->address();
}

bool Sequence::draining() const {
  return RemoteSequence::Latest(remote_)->server()->connection->draining;
}

absl::StatusOr<SequenceInfo> Sequence::Describe() const {
  WINNOW_ASSIGN_OR_RETURN(const Batch batch, Batch::Of(*this));
  v1::SessionRequest call;
  call.mutable_describe_sequences()->add_sequences(batch[0]->handle());
  WINNOW_ASSIGN_OR_RETURN(const auto reply, batch.Call(call));
  const v1::Sequence& state = reply.describe_sequences().sequences(0);
  batch[0]->Update(state);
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
  WINNOW_ASSIGN_OR_RETURN(const auto forks,
                          Client(remote_->server()).Fork(std::array{Cut{*this, length}}));
  return forks.front();
}

absl::Status Sequence::Truncate(int64_t length) const {
  return Client(remote_->server()).Truncate(std::array{Cut{*this, length}});
}

absl::Status Sequence::Reserve(int64_t length) const {
  return Client(remote_->server()).Reserve(std::array{Cut{*this, length}});
}

// Any use renews the lease, and this one also fails as it should if the sequence is lost.
absl::Status Sequence::Renew() const { return Describe().status(); }

absl::Status Sequence::Release() const { return Client(remote_->server()).Release({this, 1}); }

absl::StatusOr<KeysAndValues> Sequence::Read(int64_t layer, int64_t start,
                                             std::optional<int64_t> stop) const {
  WINNOW_ASSIGN_OR_RETURN(const Batch batch, Batch::Of(*this));
  v1::SessionRequest call;
  v1::ReadSequenceRequest& request = *call.mutable_read_sequence();
  request.set_sequence(batch[0]->handle());
  request.set_layer(layer);
  request.set_start(start);
  if (stop) request.set_stop(*stop);
  WINNOW_ASSIGN_OR_RETURN(auto reply, batch.Call(call));
  v1::ReadSequenceResponse& response = *reply.mutable_read_sequence();
  return KeysAndValues{client::Take(*response.mutable_k()),
                       client::TakeIfSet(*response.mutable_v())};
}

absl::StatusOr<Representations> Sequence::ReadRepresentations(int64_t layer) const {
  WINNOW_ASSIGN_OR_RETURN(const Batch batch, Batch::Of(*this));
  v1::SessionRequest call;
  call.mutable_read_representations()->set_sequence(batch[0]->handle());
  call.mutable_read_representations()->set_layer(layer);
  WINNOW_ASSIGN_OR_RETURN(auto reply, batch.Call(call));
  v1::ReadRepresentationsResponse& response = *reply.mutable_read_representations();
  return Representations{.start = response.start(),
                         .means = client::TakeIfSet(*response.mutable_means()),
                         .signs = client::TakeIfSet(*response.mutable_signs()),
                         .magnitudes = client::TakeIfSet(*response.mutable_magnitudes()),
                         .minima = client::TakeIfSet(*response.mutable_minima()),
                         .maxima = client::TakeIfSet(*response.mutable_maxima())};
}

}  // namespace winnow
