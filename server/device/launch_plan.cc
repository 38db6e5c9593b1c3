#include "server/device/launch_plan.h"

#include <algorithm>

namespace winnow {
namespace {

int MostTokens(std::span<const StagedTokens> list) {
  int most = 0;
  for (const StagedTokens& staged : list) most = std::max(most, staged.descriptor.tokens);
  return most;
}

void Include(const Geometry& g, const QueryRun& run, Bounds& bounds) {
  if (run.tokens == 0) return;
  bounds.listed |= run.listed();
  if (run.banded()) bounds.most_probed = std::max(bounds.most_probed, run.positions().end);
  if (!run.scored()) return;
  if (run.sampled()) {
    const int stripes = run.selector.StripesFor(g, run.View(run.tokens - 1)).count;
    bounds.most_stripes = std::max(bounds.most_stripes, stripes);
    return;
  }
  const int blocks = run.SeenByAny({0, run.tokens}).pieces(g.block_size).size();
  const int in_window = run.window > 0 ? CeilDiv(run.window, g.block_size) + 1 : blocks;
  bounds.most_blocks = std::max({1, bounds.most_blocks, std::min(blocks, in_window)});
  bounds.most_spans = std::max(bounds.most_spans, run.Spans(g).size());
  bounds.usual_scored = std::max(bounds.usual_scored, run.tokens);
  bounds.shared |= run.selector.shared;
  bounds.weighed |= run.weighed;
}

// See Bounds::fused.
bool FitsStripes(const Geometry& g, const QueryRun& run, int stripes) {
  if (run.tokens == 0) return true;
  if (run.fetched || run.weighed) return false;
  if (run.reads != Reads::kAll) return run.sampled() && run.attends();
  return run.tokens <= kMostSpeculativeTokens &&
         run.Slots(g) <= (stripes + 1) * Stripes::kMostDrawn;
}

}  // namespace

const Descriptor* LaunchPlan::Link(std::span<const StagedTokens> list) {
  descriptors_.clear();
  for (const auto& [descriptor, operands] : list) {
    descriptors_.emplace_back(descriptor).operands = Add(std::span(&operands, 1)).data();
  }
  return descriptors_.data();
}

PagedCall LaunchPlan::Plan(const LaunchParams& params) {
  used_ = 0;
  if (params.writes.empty() && params.queries.empty()) return {.batch = {.pool = params.pool}};
  const Geometry& g = params.pool.geometry;
  const int heads_per_kv = std::max(1, params.q_heads / g.kv_heads);
  const Planner planner = {g, kernels_->ChooseTiling(g, heads_per_kv, MostTokens(params.queries))};
  const auto write_count = static_cast<int>(params.writes.size());
  const auto query_count = static_cast<int>(params.queries.size());

  auto* writes = Take<PlannedWrite>(write_count);
  auto* runs = Take<QueryRun>(2 * query_count);
  Bounds bounds = {
      .work = planner.PlanQueries(SerialScan(), Link(params.queries), query_count, runs),
      .most_written = MostTokens(params.writes)};
  bounds.work =
      bounds.work + planner.PlanWrites(SerialScan(), Link(params.writes), write_count, writes);
  for (const QueryRun& run : std::span(runs, 2 * query_count)) Include(g, run, bounds);
  bounds.fused = bounds.CanFuse(g, planner.tiling, std::ssize(params.scoring_scratch)) &&
                 std::all_of(runs, runs + 2 * query_count, [&](const QueryRun& run) {
                   return FitsStripes(g, run, bounds.most_stripes);
                 });
  for (const auto& [descriptor, operands] : params.queries) {
    if (descriptor.fetched) bounds.most_sets = std::max(bounds.most_sets, operands.hot.sets());
  }

  return {.batch = {.pool = params.pool,
                    .tiling = planner.tiling,
                    .rows = bounds.work.rows,
                    .tables = params.tables,
                    .writes = OnDevice(writes),
                    .write_count = write_count,
                    .runs = OnDevice(runs),
                    .run_count = 2 * query_count,
                    .planned = Add<Work>({&bounds.work, 1}).data()},
          .bounds = bounds,
          .scratch = params.scoring_scratch};
}

}  // namespace winnow
