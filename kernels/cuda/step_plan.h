#pragma once

#include <array>
#include <vector>

#include "absl/container/flat_hash_map.h"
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
      kMaxStepColumns * (sizeof(int) + sizeof(AttentionTask) / 8) + (1 << 20);

  StepPlan(const DeviceLimits& limits, MirroredBuffer buffer, float* partials)
      : limits_(limits), buffer_(std::move(buffer)), partials_(partials) {}

  // Returns the upload that must precede Launch(). The previous plan's launches must have finished.
  Copy Plan(const StepParams& params);
  void Launch(Stream stream) const;

 private:
  // Puts a list in the buffer, and returns where the device will find it.
  template <typename T>
  std::span<T> Stage(std::span<const T> list);
  Queries StageQueries(const StepParams& params, std::span<const Query> list);

  ScoreWork PlanScoring(const StepParams& params);
  SelectWork PlanSelection(const Queries& queries);
  bool ScoresNewUnits(const StepParams& params);
  AttentionWork PlanAttention(const StepParams& params, const Queries& queries,
                              std::span<const Range> runs);

  DeviceLimits limits_;
  MirroredBuffer buffer_;
  size_t used_ = 0;
  float* partials_;

  StepParams staged_;
  ScoreWork scoring_{};
  SelectWork selection_{};
  Queries fetching_{};  // None unless some are tiered.
  bool weighs_ = false;
  bool represents_first_ = false;
  // Runs with few columns and those with many get a launch each.
  std::array<AttentionWork, 2> attention_{};

  // Kept for their memory.
  std::vector<Query> scored_;
  std::vector<ScoreRun> score_runs_;
  std::vector<int> zeros_;
  absl::flat_hash_map<const Address*, int> first_new_token_;  // By table of pages.
  std::vector<Range> runs_;
  AttentionPlan plan_;
};

}  // namespace winnow::cuda
