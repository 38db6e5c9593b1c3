// What launching any kernel needs.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/primitives/kernel_list.h"

namespace winnow::cuda {

struct Stream {
  cudaStream_t handle;
  bool overlap;  // Whether a kernel may start before the previous one ends. See overlap.cuh.
  KernelList* list = nullptr;  // If set, kernels go there, to be launched later.

  constexpr Stream serial() const { return {handle, false, list}; }
};

struct DeviceLimits {
  int multiprocessors;
  int shared_bytes_per_block;
  int shared_bytes_per_multiprocessor;
};

DeviceLimits LimitsOf(int ordinal);
// Whether the current device runs code that was compiled for that.
bool CanOverlapKernels();
// Readies a kernel for a launch with this much dynamic shared memory.
void Configure(const void* kernel, int shared_bytes, bool needs_l1);

}  // namespace winnow::cuda
