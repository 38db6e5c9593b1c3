// A barrier in shared memory at which arriving and waiting are apart, and the copies that arrive at
// one by themselves.
#pragma once

#include <cuda/ptx>

#include "kernels/cuda/primitives/ptx.cuh"

namespace winnow::cuda {

namespace ptx = ::cuda::ptx;

__device__ inline void InitBarrier(uint64_t& barrier, int arrivals) {
  ptx::mbarrier_init(&barrier, arrivals);
}

__device__ inline void Arrive(uint64_t& barrier) { ptx::mbarrier_arrive(&barrier); }

// Whether all have arrived for the `round`-th time, counted from 0. Hopper first sleeps on it.
__device__ inline bool HaveArrived(uint64_t& barrier, int round) {
#if __CUDA_ARCH__ >= 900
  constexpr uint32_t kSleepNanoseconds = 100000;
  return ptx::mbarrier_try_wait_parity(&barrier, round % 2, kSleepNanoseconds);
#else
  return ptx::mbarrier_test_wait_parity(&barrier, round % 2);
#endif
}

__device__ inline void AwaitBarrier(uint64_t& barrier, int round) {
  while (!HaveArrived(barrier, round)) {
  }
}

// After a thread has written to shared memory, and before Hopper's copy engine or wgmma uses it.
__device__ inline void PublishShared() {
#if __CUDA_ARCH__ >= 900
  ptx::fence_proxy_async(ptx::space_shared);
#endif
}

#if __CUDA_ARCH__ >= 900
// The barrier then also waits for so many bytes from the copy engine.
__device__ inline void ArriveAndExpect(uint64_t& barrier, int bytes) {
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &barrier,
                                 bytes);
}

// Starts a copy of the box at this place in a tensor map of four dimensions.
__device__ inline void CopyBox(void* shared, const void* map, int4 place, uint64_t& barrier) {
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, shared, map,
                            {place.x, place.y, place.z, place.w}, &barrier);
}
#endif

}  // namespace winnow::cuda
