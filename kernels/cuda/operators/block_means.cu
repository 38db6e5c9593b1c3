#include "kernels/cuda/operators/run.h"
#include "kernels/cuda/primitives/numeric.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 256;

// A thread per mean, so that a warp reads along a row.
template <typename T>
__global__ void MeansKernel(BlockMeansParams params) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= params.blocks * params.width) return;
  const T* column = static_cast<const T*>(params.keys) + index % params.width +
                    params.table[index / params.width] * params.block_size * params.width;
  Wide<T> sum = 0;
#pragma unroll 8
  for (int64_t i = 0; i < params.block_size; ++i) {
    sum += static_cast<Wide<T>>(column[i * params.width]);
  }
  static_cast<T*>(params.means)[index] =
      static_cast<T>(sum / static_cast<Wide<T>>(params.block_size));
}

}  // namespace

void Run(const BlockMeansParams& params, const Target& on) {
  ForFloatType(params.dtype, [&]<typename T>(T) {
    MeansKernel<T>
        <<<CeilDiv(params.blocks * params.width, kThreads), kThreads, 0, on.stream>>>(params);
  });
}

}  // namespace winnow::cuda
