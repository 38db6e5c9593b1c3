#pragma once

#include <array>
#include <chrono>
#include <optional>
#include <vector>

#include "kernels/cuda/step_plan.h"

namespace winnow::cuda {

// The steps in flight. A step that follows another uploads on a second stream, and computes once
// that one is done. So whatever is enqueued on stream() runs in order, and a freed page can be
// reused at once.
//
// The host learns that a step is done by watching its own memory, which is several microseconds
// quicker than asking the driver.
class StepQueue {
 public:
  static absl::StatusOr<std::unique_ptr<StepQueue>> Create(Backend& backend,
                                                           const DeviceLimits& limits);
  ~StepQueue();

  // As in Backend, but that errors are left for cudaGetLastError().
  void Start(const StepParams& params);
  std::optional<double> Collect();

  cudaStream_t stream() const { return streams_[0]; }

 private:
  static constexpr int kSlots = Backend::kStepsInFlight;
  using Reports = std::array<uint64_t, TransferWork::kMaxBlocks>;

  explicit StepQueue(const DeviceLimits& limits);

  std::span<uint64_t> reports(int slot) const;
  uint64_t* clock(int slot) const { return reinterpret_cast<uint64_t*>(clocks_.get()) + slot; }

  DeviceLimits limits_;
  std::array<cudaStream_t, 2> streams_{};
  cudaEvent_t previous_ = nullptr;
  bool overlap_ = CanOverlapKernels();

  Buffer partials_;
  std::vector<StepPlan> plans_;
  Buffer clocks_;  // Per slot: when its kernels could begin.
  MirroredBuffer reports_;
  std::array<int, kSlots> report_counts_{};

  int oldest_ = 0;
  int in_flight_ = 0;
  std::chrono::steady_clock::time_point next_query_;
};

}  // namespace winnow::cuda
