// Requests that copy a layer's contents out of the cache. A job refers to its arguments until it is
// done.
#pragma once

#include <memory>
#include <optional>

#include "server/engine/scheduling/job.h"
#include "winnow/results.h"

namespace winnow {

// By default, it stops at the layer's length.
std::unique_ptr<Job> ReadSequence(absl::string_view sequence, int64_t layer, int64_t start,
                                  std::optional<int64_t> stop, KeysAndValues& result,
                                  RequestMemory& memory);
std::unique_ptr<Job> ReadRepresentations(absl::string_view sequence, int64_t layer,
                                         Representations& result, RequestMemory& memory);

}  // namespace winnow
