// The library's calls for pages on a server, once their arrays have been checked.
#pragma once

#include "kernels/paged/impl.h"
#include "winnow/remote_pages.h"

namespace winnow::paged::remote {

// It only copies the batch into the plan's memory. The first call that uses the plan takes it
// along.
absl::Status Fill(const Plan::Impl& plan, const EngineBatch& batch, void* stream);

// Of `batch`, only the shapes and the operands count. `queries` is null for an append.
absl::Status Step(const RemotePages& pages, const Plan::Impl& plan, const PagedBatch& batch,
                  bool appends, const Queries* queries, void* stream);

absl::Status Copy(const RemotePages& pages, const PageCopies& copies, int device, void* stream);

}  // namespace winnow::paged::remote
