#pragma once

#include "absl/functional/function_ref.h"
#include "sequences/remote_sequence.h"
#include "winnow/v1/export.pb.h"

namespace winnow::client {

// With its lineage.
absl::StatusOr<v1::Sequence> DescribeForExport(const RemoteSequence& sequence);

// These two give the records of a sequence, which is as `state` says and must not change meanwhile.
v1::ExportRecord ExportHeader(const v1::Sequence& state, const CacheSpec& spec);
// The rest, but for the first `skipped` tokens. `take` is called from other threads, one at a time.
absl::Status ExportTokens(const RemoteSequence& sequence, const v1::Sequence& state,
                          const CacheSpec& spec, int64_t skipped,
                          absl::FunctionRef<absl::Status(const v1::ExportRecord&)> take);

}  // namespace winnow::client
