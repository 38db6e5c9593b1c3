// Requests that copy a layer's contents out of the cache.
#pragma once

#include <memory>

#include "server/engine/job.h"
#include "winnow/v1/cache.pb.h"

namespace winnow {

std::unique_ptr<Job> ReadSequence(const v1::ReadSequenceRequest&, v1::ReadSequenceResponse&,
                                  const CallOptions&);
std::unique_ptr<Job> ReadRepresentations(const v1::ReadRepresentationsRequest&,
                                         v1::ReadRepresentationsResponse&, const CallOptions&);

}  // namespace winnow
