#include "kernels/cuda/step_plan.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace winnow::cuda {

template <typename T>
std::span<const T> StepPlan::Stage(std::span<const T> list) {
  const size_t offset = std::exchange(used_, RoundUp(used_ + list.size_bytes(), 16));
  std::uninitialized_copy(list.begin(), list.end(),
                          reinterpret_cast<T*>(buffer_.host.get() + offset));
  return {reinterpret_cast<const T*>(buffer_.device.get() + offset), list.size()};
}

ScoreWork StepPlan::PlanScoring(const StepParams& params) {
  const Geometry& g = params.geometry;
  const int longest_run = QueriesPerScoreRun(params.q_heads / g.kv_heads);
  scored_.clear();
  score_runs_.clear();
  ScoreWork work{};
  for (const Query& query : params.queries) {
    if (!query.scored()) continue;
    const int index = static_cast<int>(scored_.size());
    scored_.push_back(query);
    work.most_blocks = std::max(work.most_blocks, query.scoring.blocks.size());
    if (query.scoring.candidates.size() == 0) continue;

    const Range spans = query.scoring.candidates.pieces(kSpanTokens / g.block_size);
    ScoreRun* run = score_runs_.empty() ? nullptr : &score_runs_.back();
    if (run == nullptr || run->queries.end != index || run->queries.size() == longest_run ||
        scored_[index - 1].item != query.item) {
      run = &score_runs_.emplace_back(Range{index, index}, spans, work.total_spans);
    }
    ++run->queries.end;
    run->spans = {std::min(run->spans.begin, spans.begin), std::max(run->spans.end, spans.end)};
    work.total_spans = run->spans_before + run->spans.size();
  }
  work.queries = {g, params.q_heads, Stage<Query>(scored_).data(),
                  static_cast<int>(scored_.size())};
  work.runs = Stage<ScoreRun>(score_runs_).data();
  work.run_count = static_cast<int>(score_runs_.size());
  return work;
}

AttentionWork StepPlan::PlanAttention(const StepParams& params, const Queries& queries,
                                      std::span<const Range> runs) {
  if (runs.empty()) return {};
  const int columns = std::ranges::max(runs, {}, &Range::size).size() * queries.group();
  const AttentionShape shape = ChooseAttentionShape(params.geometry, columns, limits_);
  winnow::PlanAttention(params.queries, runs, ChoosePlanOptions(shape, queries.group(), limits_),
                        plan_);
  return {.queries = queries,
          .shape = shape,
          .tasks = Stage<AttentionTask>(plan_.tasks).data(),
          .task_count = static_cast<int>(plan_.tasks.size()),
          .merges = Stage<Tile>(plan_.merges).data(),
          .merge_count = static_cast<int>(plan_.merges.size()),
          .partials = reinterpret_cast<float*>(partials_.get())};
}

void StepPlan::Upload(const StepParams& params, cudaStream_t stream) {
  used_ = 0;
  staged_ = {.geometry = params.geometry,
             .q_heads = params.q_heads,
             .copies = Stage(params.copies),
             .appends = Stage(params.appends),
             .units = Stage(params.units),
             .queries = Stage(params.queries),
             .reads = Stage(params.reads)};
  scoring_ = PlanScoring(params);

  const Queries queries = {params.geometry, params.q_heads, staged_.queries.data(),
                           static_cast<int>(params.queries.size())};
  FindRuns(params.queries, runs_);
  const auto longer = std::ranges::partition(runs_, [](Range run) { return run.size() == 1; });
  attention_ = {PlanAttention(params, queries, {runs_.begin(), longer.begin()}),
                PlanAttention(params, queries, longer)};
  cudaMemcpyAsync(buffer_.device.get(), buffer_.host.get(), used_, cudaMemcpyHostToDevice, stream);
}

void StepPlan::Launch(cudaStream_t stream) const {
  const Geometry& g = staged_.geometry;
  if (!staged_.copies.empty()) CopyPages(staged_.copies, stream);
  if (!staged_.appends.empty()) Append(g, staged_.appends, stream);
  if (!staged_.units.empty()) Represent(g, staged_.units, stream);
  if (scoring_.total_spans > 0) (g.sketched() ? ScoreSketches : ScoreSummaries)(scoring_, stream);
  if (scoring_.queries.count > 0) {
    CombineHeads(scoring_, stream);
    SelectBlocks(scoring_.queries, stream);
  }
  for (const AttentionWork& work : attention_) {
    if (work.task_count > 0) Attend(work, stream);
    if (work.merge_count > 0) MergeSplits(work, stream);
  }
  if (!staged_.reads.empty()) Read(g, staged_.reads, stream);
}

}  // namespace winnow::cuda
