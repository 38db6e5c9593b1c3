#include "convert.h"
#include "tracker.h"
#include "winnow/client.h"
#include "winnow/random.h"
#include "winnow/status_macros.h"

namespace winnow {

Sequence Cache::Track(const v1::Sequence& state) const {
  return {core_, core_->tracker.Track(state)};
}

absl::StatusOr<CacheInfo> Cache::Describe() const {
  v1::SessionRequest call;
  call.mutable_describe_cache()->set_name(name_);
  WINNOW_ASSIGN_OR_RETURN(const auto reply, core_->connection.Call(call));
  return client::Decode(reply.describe_cache().cache());
}

absl::StatusOr<Sequence> Cache::CreateSequence(std::optional<double> lease_seconds) const {
  WINNOW_ASSIGN_OR_RETURN(const auto sequences, CreateSequences(1, lease_seconds));
  return sequences.front();
}

absl::StatusOr<std::vector<Sequence>> Cache::CreateSequences(
    int64_t count, std::optional<double> lease_seconds) const {
  v1::SessionRequest call;
  v1::CreateSequencesRequest& request = *call.mutable_create_sequences();
  request.set_cache(name_);
  request.set_count(count);
  request.set_idempotency_key(RandomHex(client::kKeyDigits));
  if (lease_seconds) request.set_lease_seconds(*lease_seconds);
  WINNOW_ASSIGN_OR_RETURN(const auto reply, core_->connection.Call(call));
  std::vector<Sequence> sequences;
  for (const v1::Sequence& sequence : reply.create_sequences().sequences()) {
    sequences.push_back(Track(sequence));
  }
  return sequences;
}

absl::StatusOr<Sequence> Cache::AdoptSequence(const std::string& handle) const {
  v1::SessionRequest call;
  call.mutable_describe_sequences()->add_sequences(handle);
  WINNOW_ASSIGN_OR_RETURN(const auto reply, core_->connection.Call(call));
  const v1::Sequence& sequence = reply.describe_sequences().sequences(0);
  if (sequence.cache() != name_) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the sequence belongs to cache \"%s\", and must belong to \"%s\"",
                        sequence.cache(), name_));
  }
  return Track(sequence);
}

}  // namespace winnow
