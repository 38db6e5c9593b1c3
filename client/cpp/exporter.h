#pragma once

#include "absl/functional/function_ref.h"
#include "tracker.h"
#include "winnow/v1/export.pb.h"

namespace winnow::client {

absl::StatusOr<v1::Sequence> DescribeAt(const Location& location);

// Gives `take` the records of a sequence, which is as `state` says and must not change meanwhile.
// It is called from other threads, one at a time.
absl::Status Export(Connection& connection, const v1::Sequence& state, const CacheSpec& spec,
                    absl::FunctionRef<absl::Status(const v1::ExportRecord&)> take);

}  // namespace winnow::client
