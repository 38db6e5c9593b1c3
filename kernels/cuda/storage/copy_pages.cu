#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/numeric.cuh"
#include "kernels/cuda/primitives/overlap.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 512;

// A block per pair of pages and KV head.
__global__ void __launch_bounds__(kThreads)
    CopyPagesKernel(const __grid_constant__ PageCopies copies) {
  copies.Copy(static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y), Thread(), kThreads);
}

}  // namespace

bool CanOverlapKernels() {
  cudaFuncAttributes attributes{};
  cudaFuncGetAttributes(&attributes, CopyPagesKernel);
  return attributes.ptxVersion >= 90;
}

void CopyPages(const PageCopies& copies, Stream stream) {
  if (copies.count == 0) return;
  Launch(CopyPagesKernel, {dim3(copies.count, copies.pool.geometry.kv_heads), kThreads},
         stream.serial(), copies);
}

}  // namespace winnow::cuda
