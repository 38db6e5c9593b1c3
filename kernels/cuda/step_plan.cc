#include "kernels/cuda/step_plan.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>

namespace winnow::cuda {

template <typename T>
std::span<T> StepPlan::Stage(std::span<const T> list) {
  const size_t offset = std::exchange(used_, RoundUp(used_ + list.size_bytes(), 16));
  std::uninitialized_copy(list.begin(), list.end(),
                          reinterpret_cast<T*>(buffer_.host.get() + offset));
  return {reinterpret_cast<T*>(buffer_.device.get() + offset), list.size()};
}

Queries StepPlan::StageQueries(const StepParams& params, std::span<const Query> list) {
  return {params.geometry, params.q_heads, params.group(), Stage(list).data(),
          static_cast<int>(list.size())};
}

ScoreWork StepPlan::PlanScoring(const StepParams& params) {
  const Geometry& g = params.geometry;
  const int quartets = CeilDiv(params.group(), 4);
  int most_quartets = 0;
  scored_.clear();
  score_runs_.clear();
  ScoreWork work{};
  for (const Query& query : params.queries) {
    if (!query.scored()) continue;
    const int index = static_cast<int>(scored_.size());
    scored_.push_back(query);
    if (query.scoring.candidates.size() == 0) continue;

    const Range spans = query.scoring.candidates.pieces(kSpanTokens / g.block_size);
    ScoreRun* run = score_runs_.empty() ? nullptr : &score_runs_.back();
    if (run == nullptr || run->queries.end != index ||
        run->queries.size() * quartets >= ScoreShape::kEnoughQuartets ||
        scored_[index - 1].item != query.item) {
      run = &score_runs_.emplace_back(query.representation_pages, Range{index, index}, spans,
                                      work.total_spans);
    }
    ++run->queries.end;
    run->spans = {std::min(run->spans.begin, spans.begin), std::max(run->spans.end, spans.end)};
    work.total_spans = run->spans_before + run->spans.size();
    most_quartets = std::max(most_quartets, run->queries.size() * quartets);
  }
  if (work.total_spans > 0) {
    work.shape = ChooseScoreShape(g, work.total_spans * g.kv_heads, most_quartets, limits_);
  }
  work.queries = StageQueries(params, scored_);
  work.runs = Stage<ScoreRun>(score_runs_).data();
  work.run_count = static_cast<int>(score_runs_.size());
  return work;
}

SelectWork StepPlan::PlanSelection(const Queries& queries) {
  if (scored_.empty()) return {};
  int longest = 0;
  int terms = 0;
  for (const Query& query : scored_) {
    longest = std::max(longest, query.scoring.blocks.size());
    terms = std::max(terms, query.scoring.voters(0, queries.group, queries.q_heads).size());
  }
  const int rows = queries.count * queries.geometry.kv_heads;
  const SelectShape shape = ChooseSelectShape(rows, longest, terms, limits_);
  zeros_.resize(shape.slices > 1 ? rows : 0);
  return {queries, shape, Stage<int>(zeros_).data()};
}

AttentionWork StepPlan::PlanAttention(const StepParams& params, const Queries& queries,
                                      std::span<const Range> runs) {
  if (runs.empty()) return {};
  const int columns = std::ranges::max(runs, {}, &Range::size).size() * queries.group;
  const AttentionShape shape = ChooseAttentionShape(params.geometry, columns, limits_);
  winnow::PlanAttention(params.queries, runs, ChoosePlanOptions(shape, queries.group, limits_),
                        plan_);
  // Blocks start in this order, so the short ones fill the gaps at the end.
  std::ranges::sort(plan_.tasks, std::greater(),
                    [](const AttentionTask& task) { return task.slots.size(); });
  return {.queries = queries,
          .shape = shape,
          .tasks = Stage<AttentionTask>(plan_.tasks).data(),
          .task_count = static_cast<int>(plan_.tasks.size()),
          .merges = Stage<Tile>(plan_.merges).data(),
          .merge_count = static_cast<int>(plan_.merges.size()),
          .partials = partials_};
}

bool StepPlan::ScoresNewUnits(const StepParams& params) {
  if (params.units.empty()) return false;
  first_new_token_.clear();
  for (const Unit& unit : params.units) {
    first_new_token_.try_emplace(unit.pages, unit.index * params.geometry.unit_tokens());
  }
  return std::ranges::any_of(scored_, [&](const Query& query) {
    const auto found = first_new_token_.find(query.pages);
    return found != first_new_token_.end() &&
           found->second < query.scoring.candidates.end * params.geometry.block_size;
  });
}

Copy StepPlan::Plan(const StepParams& params) {
  used_ = 0;
  staged_ = {.geometry = params.geometry,
             .copies = Stage(params.copies),
             .appends = Stage(params.appends),
             .units = Stage(params.units),
             .reads = Stage(params.reads)};
  scoring_ = PlanScoring(params);
  selection_ = PlanSelection(scoring_.queries);
  weighs_ = std::ranges::any_of(scored_, &Query::weighed);

  const Queries queries = StageQueries(params, params.queries);
  fetching_ = std::ranges::any_of(params.queries, &Query::tiered) ? queries : Queries{};
  FindRuns(params.queries, runs_);
  const auto wider = std::ranges::partition(runs_, [&](Range run) {
    return run.size() * queries.group <= AttentionShape::kNarrowColumns;
  });
  attention_ = {PlanAttention(params, queries, {runs_.begin(), wider.begin()}),
                PlanAttention(params, queries, wider)};
  represents_first_ = runs_.empty() || ScoresNewUnits(params);
  return {buffer_.host.get(), buffer_.device.get(), static_cast<int64_t>(used_)};
}

void StepPlan::Launch(Stream stream) const {
  const Geometry& g = staged_.geometry;
  if (!staged_.copies.empty()) CopyPages(staged_.copies, stream);
  if (!staged_.appends.empty()) Append(g, staged_.appends, stream);
  // Kernels read their lists at once, so the first must not overlap the upload.
  const Stream first = staged_.appends.empty() ? stream.serial() : stream;

  // In decoding, no query needs the units that its step completes. They are then represented
  // alongside attention.
  std::span<const Unit> units = staged_.units;
  const auto represent = [&](Stream on) {
    if (!units.empty()) (g.sketched() ? Sketch : Summarize)(g, std::exchange(units, {}), on);
  };
  const bool serial = represents_first_ && !units.empty();
  if (serial) represent(stream.serial());

  if (scoring_.queries.count > 0) {
    const bool scores = scoring_.total_spans > 0;
    if (g.sketched()) RoundQueries(scoring_.queries, serial ? stream.serial() : first);
    if (scores) g.sketched() ? ScoreSketches(scoring_, stream) : ScoreSummaries(scoring_, first);
    if (g.representation != Representation::kMean) {
      MeasureFixed(scoring_.queries, scores ? stream : stream.serial());
    }
    SelectBlocks(selection_, scores ? stream : first);
    if (weighs_) Weigh(scoring_.queries, stream);
  }
  if (fetching_.count > 0) FetchBlocks(fetching_, scoring_.queries.count > 0 ? stream : first);
  const bool follows = scoring_.queries.count > 0 || fetching_.count > 0;
  for (const AttentionWork& work : attention_) {
    if (work.task_count == 0) continue;
    (work.shape.wide() ? AttendWide : AttendNarrow)(work, follows ? stream : first);
    represent(stream);
    if (work.merge_count > 0) MergeSplits(work, stream);
  }
  if (!staged_.reads.empty()) Read(g, staged_.reads, stream);
}

}  // namespace winnow::cuda
