#include "kernels/cuda/primitives/stream.h"

#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"

namespace winnow::cuda {

DeviceLimits LimitsOf(int ordinal) {
  cudaDeviceProp properties{};
  cudaGetDeviceProperties(&properties, ordinal);
  return {
      .multiprocessors = properties.multiProcessorCount,
      .shared_bytes_per_block = static_cast<int>(properties.sharedMemPerBlockOptin),
      .shared_bytes_per_multiprocessor = static_cast<int>(properties.sharedMemPerMultiprocessor)};
}

// Setting an attribute costs about as much as a launch, so what was set is remembered.
void Configure(const void* kernel, int shared_bytes, bool needs_l1) {
  static absl::Mutex mutex(absl::kConstInit);
  static auto* const most_bytes = new absl::flat_hash_map<std::pair<int, const void*>, int>;
  int device = 0;
  cudaGetDevice(&device);
  absl::MutexLock lock(&mutex);
  const auto [most, is_new] = most_bytes->try_emplace({device, kernel}, 0);
  if (is_new && !needs_l1) {
    // Kernels can share a multiprocessor only if they divide its memory in the same way.
    cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                         cudaSharedmemCarveoutMaxShared);
  }
  if (shared_bytes > most->second) {
    most->second = shared_bytes;
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  }
}

}  // namespace winnow::cuda
