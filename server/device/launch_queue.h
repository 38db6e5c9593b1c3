#pragma once

#include <array>
#include <chrono>
#include <optional>
#include <vector>

#include "server/device/launch_plan.h"
#include "server/device/transfer.h"

namespace winnow::cuda {

// The launches in flight. A launch that follows another uploads on a second stream, and computes
// once that one is done. So whatever is enqueued on stream() runs in order, and a freed page can be
// reused at once.
//
// The host learns that a launch is done by watching its own memory, which is several microseconds
// quicker than asking the driver.
class LaunchQueue {
 public:
  static absl::StatusOr<std::unique_ptr<LaunchQueue>> Create(Backend& backend,
                                                             const DeviceKernels& kernels,
                                                             const DeviceLimits& limits);
  ~LaunchQueue();

  // As in Backend, but that most errors are left for cudaGetLastError().
  absl::Status Start(const LaunchParams& params);
  std::optional<double> Collect();

 private:
  static constexpr int kSlots = Backend::kLaunchesInFlight;
  using Reports = std::array<uint64_t, TransferWork::kMaxBlocks>;

  LaunchQueue(const DeviceKernels& kernels, const DeviceLimits& limits);

  cudaStream_t stream() const { return streams_[0]; }
  std::span<uint64_t> reports(int slot) const;
  uint64_t* clock(int slot) const { return reinterpret_cast<uint64_t*>(clocks_.get()) + slot; }

  const DeviceKernels& kernels_;
  DeviceLimits limits_;
  std::array<cudaStream_t, 2> streams_{};
  cudaEvent_t previous_ = nullptr;
  bool overlap_ = CanOverlapKernels();

  Buffer partials_;
  std::vector<LaunchPlan> plans_;
  Buffer clocks_;  // Per slot: when its kernels could begin.
  MirroredBuffer reports_;
  std::array<int, kSlots> report_counts_{};

  int oldest_ = 0;
  int in_flight_ = 0;
  std::chrono::steady_clock::time_point next_query_;
};

}  // namespace winnow::cuda
