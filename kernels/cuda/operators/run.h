// The operators' kernels, as seen from the host. As in launch.h, these only enqueue work.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/tuning.h"
#include "kernels/operators/params.h"

namespace winnow::cuda {

struct Target {
  cudaStream_t stream;
  DeviceLimits limits;
  // CUB clears the runtime's latest error, so its callers leave the first that they see here.
  mutable cudaError_t cleared_error = cudaSuccess;
};

inline void Run(const CopyParams& params, const Target& on) {
  params.from == nullptr
      ? cudaMemsetAsync(params.to, 0, params.bytes, on.stream)
      : cudaMemcpyAsync(params.to, params.from, params.bytes, cudaMemcpyDeviceToDevice, on.stream);
}
void Run(const BlockMeansParams& params, const Target& on);
void Run(const TopKParams& params, const Target& on);
void Run(const SddmmParams& params, const Target& on);
void Run(const SpmmParams& params, const Target& on);
void Run(const SparseAttentionParams& params, const Target& on);
void Run(const SoftmaxParams& params, const Target& on);
void Run(const SoftmaxBackwardParams& params, const Target& on);
void Run(const BlockMatmulParams& params, const Target& on);
void Run(const SampledProductParams& params, const Target& on);
void Run(const ClusterParams& params, const Target& on);

// Softmax's quick ways, which return false for what they do not suit.
bool RunInRegisters(const SoftmaxParams& params, const Target& on);
bool RunInRegisters(const SoftmaxBackwardParams& params, const Target& on);
// Attention's, likewise. A value that is not finite may spoil rows that do not name it, or that
// have masked it.
bool RunInTiles(const SparseAttentionParams& params, const Target& on);
bool RunInWindow(const SparseAttentionParams& params, const Target& on);
// BlockMatmul's for many short rows, likewise, and that for a few rows.
bool MultiplyResidentRows(const BlockMatmulParams& params, const Target& on);
void MultiplyFewRows(const BlockMatmulParams& params, const Target& on);

}  // namespace winnow::cuda
