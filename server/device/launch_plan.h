#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "kernels/device_kernels.h"
#include "server/device/backend.h"

namespace winnow {

// Turns a LaunchParams into a call of the library's kernels. The host knows the whole batch, so it
// runs the planner itself, and the grids fit exactly. The plan reaches the device in one copy.
class LaunchPlan {
 public:
  // Room for the longest lists that a LaunchParams may have.
  static constexpr size_t kBufferBytes =
      kMaxLaunchEntries * (sizeof(Operands) + 2 * sizeof(QueryRun)) + 1024;

  LaunchPlan(const DeviceKernels& kernels, MirroredBuffer buffer)
      : kernels_(&kernels), buffer_(std::move(buffer)) {}

  // The previous plan's kernels must have finished. The caller adds `batch.partials`.
  PagedCall Plan(const LaunchParams& params);

  // Adds a list to the plan, and returns where the device will find it.
  template <typename T>
  std::span<const T> Add(std::span<const T> list) {
    T* host = Take<T>(list.size());
    std::ranges::uninitialized_copy(list, std::span(host, list.size()));
    return {OnDevice(host), list.size()};
  }

  // It must precede the kernels.
  Copy upload() const { return {buffer_.host.get(), buffer_.device.get(), used_}; }

 private:
  template <typename T>
  T* Take(int64_t count) {
    const int64_t first = std::exchange(used_, RoundUp(used_ + count * int64_t{sizeof(T)}, 16));
    return reinterpret_cast<T*>(buffer_.host.get() + first);
  }
  template <typename T>
  const T* OnDevice(const T* host) const {
    const auto offset = reinterpret_cast<const std::byte*>(host) - buffer_.host.get();
    return reinterpret_cast<const T*>(buffer_.device.get() + offset);
  }
  // Adds their operands, and returns their descriptors, which last until the next call.
  const Descriptor* Link(std::span<const StagedTokens> list);

  const DeviceKernels* kernels_;
  MirroredBuffer buffer_;
  int64_t used_ = 0;
  std::vector<Descriptor> descriptors_;
};

}  // namespace winnow
