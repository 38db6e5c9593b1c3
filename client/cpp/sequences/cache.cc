// Cache's calls, but for those on batches.
#include "nodes/fleet.h"
#include "sequences/remote_sequence.h"
#include "transport/convert.h"
#include "winnow/client.h"
#include "winnow/status_macros.h"

namespace winnow {

Cache::Cache(std::shared_ptr<client::Fleet> fleet, const v1::Cache& declared)
    : fleet_(std::move(fleet)),
      name_(declared.name()),
      server_run_(declared.server_run()),
      spec_(client::Decode(declared).spec),
      token_bytes_(spec_.host ? declared.host_bytes_per_token() : declared.bytes_per_token()) {}

absl::StatusOr<CacheInfo> Cache::Describe() const {
  v1::SessionRequest call;
  call.mutable_describe_cache()->set_name(name_);
  call.mutable_describe_cache()->set_return_channel_scales(true);
  WINNOW_ASSIGN_OR_RETURN(auto answers, fleet_->AskAny(call));
  v1::DescribeCacheResponse& first = *answers.front().reply->mutable_describe_cache();
  CacheInfo info = client::Decode(first.cache());
  info.channel_scales = client::TakeIfSet(*first.mutable_channel_scales());
  for (const client::Answer& other : std::span(answers).subspan(1)) {
    info.sequences += other.reply->describe_cache().cache().sequences();
  }
  return info;
}

absl::StatusOr<Sequence> Cache::CreateSequence(std::optional<double> lease_seconds,
                                               int64_t reserve) const {
  WINNOW_ASSIGN_OR_RETURN(const auto sequences, CreateSequences(1, lease_seconds, reserve));
  return sequences.front();
}

absl::StatusOr<std::vector<Sequence>> Cache::CreateSequences(int64_t count,
                                                             std::optional<double> lease_seconds,
                                                             int64_t reserve) const {
  v1::CreateSequencesRequest request;
  request.set_count(count);
  if (lease_seconds) request.set_lease_seconds(*lease_seconds);
  return Place(std::move(request), {reserve});
}

absl::StatusOr<Sequence> Cache::AdoptSequence(const std::string& handle) const {
  v1::SessionRequest call;
  call.mutable_describe_sequences()->add_sequences(handle);
  WINNOW_ASSIGN_OR_RETURN(const auto answers, fleet_->AskAny(call));
  const auto& [server, reply] = answers.front();
  const v1::Sequence& sequence = reply->describe_sequences().sequences(0);
  if (sequence.cache() != name_) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the sequence belongs to cache \"%s\", and must belong to \"%s\"",
                        sequence.cache(), name_));
  }
  // The server may have restarted, and given the name to another spec.
  WINNOW_RETURN_IF_ERROR(Client(server).DeclareCache(name_, spec_).status());
  return Sequence(client::RemoteSequence::Track(server, sequence));
}

}  // namespace winnow
