// Brings pieces of memory that are read only once into shared memory, while a block goes on
// working.
#pragma once

#include "kernels/cuda/primitives/async_barrier.cuh"
#include "kernels/cuda/primitives/numeric.cuh"

namespace winnow::cuda {

// Lives in shared memory. On Hopper the copy engine does the work, so the block's own loads do not
// queue behind it, and the bytes are the first to leave the L2 cache.
class SharedFetch {
 public:
  static constexpr int kPieceLanes = 8;

  // By one thread, before a barrier. Every order has this many pieces.
  __device__ void Open(int pieces) {
#if __CUDA_ARCH__ >= 900
    InitBarrier(barrier_, pieces);
    PublishShared();
#else
    InitBarrier(barrier_, pieces * kPieceLanes);
#endif
  }

  // By kPieceLanes neighbouring threads for each piece, once the block is done with the previous
  // order. All three are multiples of 16.
  __device__ void Order(std::byte* shared, const std::byte* global, int bytes) {
    const int lane = Thread() % kPieceLanes;
#if __CUDA_ARCH__ >= 900
    if (lane > 0) return;
    ArriveAndExpect(barrier_, bytes);
    // cuda::ptx has no cache hints.
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%1], [%2], %3, [%0], policy; }" ::"r"(SharedAddress(&barrier_)),
        "r"(SharedAddress(shared)), "l"(global), "r"(bytes)
        : "memory");
#else
    for (int i = 16 * lane; i < bytes; i += 16 * kPieceLanes) CopyAsync(shared + i, global + i);
    ptx::cp_async_mbarrier_arrive_noinc(&barrier_);
#endif
  }

  // For the nth order, counted from 0.
  __device__ void Await(int nth) { AwaitBarrier(barrier_, nth); }

 private:
  uint64_t barrier_;
};

}  // namespace winnow::cuda
