// The kernels of a call on pages that are on a server. kernels/paged/remote/mailbox.h says what
// they do.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/paged/remote/mailbox.h"

namespace winnow::cuda {

// Loading a kernel at its first launch can wait for a stream, which may itself be waiting.
void LoadRelayKernels();

void FillRemotePlan(const paged::remote::Pieces& batch, Address plan, cudaStream_t stream);
void Post(const paged::remote::Exchange& exchange, cudaStream_t stream);
void Collect(const paged::remote::Exchange& exchange, cudaStream_t stream);

}  // namespace winnow::cuda
