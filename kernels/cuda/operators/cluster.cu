#include "kernels/cuda/operators/piece.cuh"
#include "kernels/cuda/operators/run.h"
#include "kernels/operators/cluster.h"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 128;

struct Device {
  __device__ static double Load(Values values, int64_t i) { return cuda::Load<double>(values, i); }
  __device__ static int CountOnes(uint64_t bits) { return __popcll(bits); }
  __device__ static void Increment(int& count) { atomicAdd(&count, 1); }
};

__global__ void RunStage(const ClusterParams params) {
  const int64_t unit = params.units.begin + int64_t{blockIdx.x} * kThreads + Thread();
  if (unit < params.units.end) cluster::RunUnit<Device>(params, unit);
}

}  // namespace

void Run(const ClusterParams& params, const Target& on) {
  RunStage<<<CeilDiv(params.units.size(), kThreads), kThreads, 0, on.stream>>>(params);
}

}  // namespace winnow::cuda
