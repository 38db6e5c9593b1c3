#include "kernels/cuda/primitives/numeric.cuh"
#include "kernels/cuda/relay/exchange.h"

namespace winnow::cuda {
namespace {

using paged::remote::Exchange;
using paged::remote::Pieces;

// Each block reads the mailbox across the bus, and those reads take turns. So blocks are large.
constexpr int kThreads = 1024;
constexpr int kMostBlocks = 32;

// A graph's replay repeats its arguments, so plans are numbered here.
__device__ unsigned long long fillings = 0;

__device__ int First() { return static_cast<int>(blockIdx.x) * kThreads + Thread(); }
__device__ int Step() { return static_cast<int>(gridDim.x) * kThreads; }

// A read of host memory takes a microsecond, so each thread gets one word, where that is possible.
template <typename... Args>
void Launch(void (*kernel)(Args...), int64_t bytes, cudaStream_t stream, const Args&... args) {
  const cudaLaunchConfig_t config = {
      .gridDim = dim3(std::clamp<int64_t>(CeilDiv(bytes, 16 * kThreads), 1, kMostBlocks)),
      .blockDim = dim3(kThreads),
      .stream = stream};
  cudaLaunchKernelEx(&config, kernel, args...);
}

__global__ void __launch_bounds__(kThreads)
    FillKernel(const __grid_constant__ Pieces batch, Address plan) {
  if (First() == 0) *reinterpret_cast<uint64_t*>(plan) = atomicAdd(&fillings, 1) + 1;
  batch.Pack(plan, First(), Step());
}

__global__ void __launch_bounds__(kThreads) PostKernel(const __grid_constant__ Exchange exchange) {
  __shared__ Exchange::Route route;
  if (Thread() == 0) route = exchange.RouteOut();
  __syncthreads();
  exchange.Post(route, First(), Step());
}

__global__ void __launch_bounds__(kThreads)
    CollectKernel(const __grid_constant__ Exchange exchange) {
  __shared__ Exchange::Route route;
  if (Thread() == 0) route = exchange.RouteBack();
  __syncthreads();
  exchange.Collect(route, First(), Step());
}

}  // namespace

void LoadRelayKernels() {
  cudaFuncAttributes attributes{};
  cudaFuncGetAttributes(&attributes, FillKernel);
  cudaFuncGetAttributes(&attributes, PostKernel);
  cudaFuncGetAttributes(&attributes, CollectKernel);
}

void FillRemotePlan(const Pieces& batch, Address plan, cudaStream_t stream) {
  Launch(FillKernel, batch.bytes(), stream, batch, plan);
}

void Post(const Exchange& exchange, cudaStream_t stream) {
  const paged::remote::Shipment& shipment = exchange.shipment;
  Launch(PostKernel, std::max(shipment.inputs.bytes(), shipment.plan.bytes()), stream, exchange);
}

void Collect(const Exchange& exchange, cudaStream_t stream) {
  Launch(CollectKernel, exchange.shipment.outputs.bytes(), stream, exchange);
}

}  // namespace winnow::cuda
