// Runs the planner on the device, so that a plan can be made inside a CUDA graph.
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/numeric.cuh"
#include "kernels/cuda/primitives/overlap.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 256;

// The planner's scan, by a block. A thread gets the same indices in every scan.
struct BlockScan {
  template <typename Value, typename Emit>
  __device__ auto operator()(int count, const Value& value, const Emit& emit) const {
    using Sum = decltype(value(0));
    using Scan = cub::BlockScan<Sum, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage storage;
    Sum sum{};
    for (int i = Thread(); i - Thread() < count; i += kThreads) {
      Sum before;
      Sum through;
      Scan(storage).ExclusiveScan(i < count ? value(i) : Sum{}, before, Sum{}, std::plus<Sum>(),
                                  through);
      if (i < count) emit(i, sum + before);
      sum = sum + through;
      __syncthreads();
    }
    return sum;
  }
};

// A block per sequence.
__global__ void __launch_bounds__(kThreads)
    DescribeKernel(const __grid_constant__ EngineBatch batch) {
  batch.Describe(static_cast<int>(blockIdx.x), Thread(), kThreads,
                 [](bool good) { return __syncthreads_and(good) != 0; });
}

__global__ void __launch_bounds__(kThreads) PlanKernel(const __grid_constant__ EngineBatch batch) {
  const Work work = batch.Plan(BlockScan());
  if (Thread() == 0) *batch.plan.work = work;
}

}  // namespace

void Plan(const EngineBatch& batch, Stream stream) {
  if (batch.sequences > 0) {
    Launch(DescribeKernel, {dim3(batch.sequences), kThreads}, stream.serial(), batch);
  }
  Launch(PlanKernel, {dim3(1), kThreads}, stream.serial(), batch);
}

}  // namespace winnow::cuda
