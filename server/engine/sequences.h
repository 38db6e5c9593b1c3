// Requests about the lives of sequences. None needs the device, and only a reservation needs room
// in the pool.
#pragma once

#include "server/engine/check.h"
#include "server/engine/state.h"
#include "winnow/v1/cache.pb.h"

namespace winnow {

absl::Status CreateSequences(State&, const v1::CreateSequencesRequest&,
                             v1::CreateSequencesResponse&);
absl::Status ForkSequences(State&, const v1::ForkSequencesRequest&, v1::ForkSequencesResponse&);
absl::Status TruncateSequences(State&, const v1::TruncateSequencesRequest&,
                               v1::TruncateSequencesResponse&);
absl::Status ReserveSequences(State&, const v1::ReserveSequencesRequest&,
                              v1::ReserveSequencesResponse&);
absl::Status RenewSequences(State&, const v1::RenewSequencesRequest&, v1::RenewSequencesResponse&);
absl::Status ReleaseSequences(State&, const v1::ReleaseSequencesRequest&,
                              v1::ReleaseSequencesResponse&);
absl::Status DescribeSequences(State&, const v1::DescribeSequencesRequest&,
                               v1::DescribeSequencesResponse&);

using Sequences = std::vector<std::shared_ptr<Sequence>>;

absl::Status CheckBatch(const State& state, absl::string_view field, int64_t size);

inline auto SequenceOf(const State& state, const std::string& handle) {
  return state.UseSequence(handle);
}
auto SequenceOf(const State& state, const auto& item) { return state.UseSequence(item.sequence()); }

// The sequences that a batch's items name.
template <typename Item>
absl::StatusOr<Sequences> UseSequences(const State& state,
                                       const google::protobuf::RepeatedPtrField<Item>& items) {
  WINNOW_RETURN_IF_ERROR(CheckBatch(state, "the number of items", items.size()));
  Sequences sequences(items.size());
  WINNOW_RETURN_IF_ERROR(CheckItems(items.size(), [&](int i) -> absl::Status {
    WINNOW_ASSIGN_OR_RETURN(sequences[i], SequenceOf(state, items[i]));
    return absl::OkStatus();
  }));
  return sequences;
}

// The error for an item whose pages, for `what`, do not fit.
absl::Status PoolIsFull(const Cache& cache, int item, absl::string_view what);

// That none appears twice.
absl::Status CheckDistinct(const Sequences& sequences);

}  // namespace winnow
