// Launching a call's kernels one by one takes the host about four times as long as giving new
// arguments to a CUDA graph of the same kernels, and launching that. So such graphs are kept. They
// hold nothing of a call once it has run.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <memory>

namespace winnow::cuda {

// Collects kernels, and then launches them together.
class KernelList {
 public:
  explicit KernelList(cudaStream_t stream) : stream_(stream) {}

  // `kernel` has all but its arguments. `overlap` is as in Stream.
  template <typename... Args>
  void Add(const cudaKernelNodeParams& kernel, bool overlap, const Args&... args) {
    static_assert(sizeof...(Args) <= kMostArguments && ((sizeof(Args) <= kArgumentBytes) && ...));
    if (count_ == kMostKernels) Launch();
    Entry& entry = entries_[count_++];
    entry.kernel = kernel;
    entry.kernel.kernelParams = entry.pointers.data();
    entry.overlap = overlap;
    for (size_t i = 0; i < kMostArguments; ++i) entry.pointers[i] = entry.arguments[i].data();
    int i = 0;
    (std::construct_at(static_cast<Args*>(entry.pointers[i++]), args), ...);
  }

  // On the current device. It leaves the list empty, and its errors for cudaGetLastError().
  void Launch();

 private:
  static constexpr int kMostKernels = 12;
  static constexpr size_t kMostArguments = 2;
  static constexpr size_t kArgumentBytes = 1024;

  struct Entry {
    cudaKernelNodeParams kernel;
    bool overlap;
    std::array<void*, kMostArguments> pointers;
    alignas(128) std::array<std::array<std::byte, kArgumentBytes>, kMostArguments> arguments;
  };
  class Graph;

  cudaStream_t stream_;
  std::array<Entry, kMostKernels> entries_;
  int count_ = 0;
};

}  // namespace winnow::cuda
