// Launches, and programmatic dependent launch: a kernel may start while the one before it still
// runs, and get as far as it can without that one's results.
//
// Most kernels call FollowPrevious() before they touch anything that a kernel writes. So when a
// kernel starts, all but the one before it have finished. Those that run beside the previous kernel
// call ReleaseNext() first and PassOnPrevious() last. A block that finds no work calls only that.
#pragma once

#include <type_traits>

#include "kernels/cuda/primitives/stream.h"

namespace winnow::cuda {

// Returns when the previous kernel has finished.
__device__ inline void AwaitPrevious() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once all of this one's blocks have called this, or ended.
__device__ inline void ReleaseNext() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ inline void FollowPrevious() {
  AwaitPrevious();
  ReleaseNext();
}

// For a kernel that needs nothing from the previous one, before it ends: the next kernel relies on
// the previous one through it. Only its last block stays behind.
__device__ inline void PassOnPrevious() {
  if (blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y && blockIdx.z + 1 == gridDim.z) {
    AwaitPrevious();
  }
}

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  // It reads so much through the L1 cache that this must not be given up for shared memory.
  bool needs_l1 = false;
};

template <typename... Args>
void Launch(void (*kernel)(Args...), Grid grid, Stream stream, std::type_identity_t<Args>... args) {
  Configure(reinterpret_cast<const void*>(kernel), grid.shared_bytes, grid.needs_l1);
  if (stream.list != nullptr) {
    return stream.list->Add({.func = reinterpret_cast<void*>(kernel),
                             .gridDim = grid.blocks,
                             .blockDim = dim3(grid.threads),
                             .sharedMemBytes = static_cast<unsigned>(grid.shared_bytes)},
                            stream.overlap, args...);
  }
  cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {.gridDim = grid.blocks,
                                     .blockDim = dim3(grid.threads),
                                     .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                     .stream = stream.handle,
                                     .attrs = &overlap,
                                     .numAttrs = stream.overlap ? 1U : 0U};
  cudaLaunchKernelEx(&config, kernel, args...);
}

}  // namespace winnow::cuda
