#pragma once

#include <array>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cuda/launch.h"

namespace winnow::cuda {

// Turns a StepParams into kernel launches. Its lists, and the work planned from them, reach the
// device in one copy.
class StepPlan {
 public:
  // Room for the longest lists that a StepParams may have.
  static constexpr size_t kBufferBytes =
      kMaxStepEntries * (2 * sizeof(Query) + sizeof(ScoreRun) + sizeof(AttentionTask)) +
      kMaxStepColumns / 8 * sizeof(AttentionTask) + (1 << 20);

  StepPlan(const DeviceLimits& limits, MirroredBuffer buffer, Buffer partials)
      : limits_(limits), buffer_(std::move(buffer)), partials_(std::move(partials)) {}

  // The previous plan's launches must have finished.
  void Upload(const StepParams& params, cudaStream_t stream);
  void Launch(cudaStream_t stream) const;

 private:
  // Puts a list in the buffer, and returns where the device will find it.
  template <typename T>
  std::span<const T> Stage(std::span<const T> list);

  ScoreWork PlanScoring(const StepParams& params);
  AttentionWork PlanAttention(const StepParams& params, const Queries& queries,
                              std::span<const Range> runs);

  DeviceLimits limits_;
  MirroredBuffer buffer_;
  size_t used_ = 0;
  Buffer partials_;

  StepParams staged_;
  ScoreWork scoring_{};
  // Single query tokens and longer runs want different shapes, so each get a launch.
  std::array<AttentionWork, 2> attention_{};

  // Kept for their memory.
  std::vector<Query> scored_;
  std::vector<ScoreRun> score_runs_;
  std::vector<Range> runs_;
  AttentionPlan plan_;
};

}  // namespace winnow::cuda
