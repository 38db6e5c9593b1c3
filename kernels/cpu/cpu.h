// The CPU back end's operations, one per file. Each spreads its work over OpenMP's threads.
#pragma once

#include <span>
#include <vector>

#include "kernels/attention_plan.h"
#include "kernels/operators.h"
#include "kernels/step.h"

namespace winnow::cpu {

void CopyPages(std::span<const Copy> copies);
void Append(const Geometry& geometry, std::span<const TokenRun> runs);
void Read(const Geometry& geometry, std::span<const TokenRun> runs);
void Represent(const Geometry& geometry, std::span<const Unit> units);

// Fills the queries' scores, and then their read lists.
void Score(const StepParams& params);
void Select(const StepParams& params);
void Weigh(const StepParams& params);
// Points the read lists at the queries' hot blocks.
void FetchBlocks(const StepParams& params);

// Score() turns masses into log shares of this log mass.
inline float& TotalMass(const Scoring& scoring, int q_head) {
  return reinterpret_cast<float*>(scoring.notes)[q_head];
}

// Attention, with the memory that it needs from one step to the next.
class Attention {
 public:
  Attention();
  void Run(const StepParams& params);

 private:
  int target_tasks_;
  std::vector<Range> runs_;
  AttentionPlan plan_;
  std::vector<float> partials_;
};

void Run(const CopyParams& params);
void Run(const BlockMeansParams& params);
void Run(const TopKParams& params);
void Run(const SddmmParams& params);
void Run(const SpmmParams& params);
void Run(const SparseAttentionParams& params);
void Run(const SoftmaxParams& params);
void Run(const SoftmaxBackwardParams& params);
void Run(const BlockMatmulParams& params);
void Run(const SampledProductParams& params);
void Run(const ClusterParams& params);

}  // namespace winnow::cpu
