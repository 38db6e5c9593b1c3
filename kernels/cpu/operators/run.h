// The operators' kernels on the CPU. Each spreads its work over OpenMP's threads.
#pragma once

#include <cstring>

#include "kernels/operators/params.h"

namespace winnow::cpu {

inline void Run(const CopyParams& params) {
  params.from == nullptr ? std::memset(params.to, 0, params.bytes)
                         : std::memcpy(params.to, params.from, params.bytes);
}
void Run(const BlockMeansParams& params);
void Run(const TopKParams& params);
void Run(const SddmmParams& params);
void Run(const SpmmParams& params);
void Run(const SparseAttentionParams& params);
void Run(const SoftmaxParams& params);
void Run(const SoftmaxBackwardParams& params);
void Run(const BlockMatmulParams& params);
void Run(const SampledProductParams& params);
void Run(const ClusterParams& params);

}  // namespace winnow::cpu
