#include "kernels/attention_plan.h"

#include <algorithm>
#include <utility>

namespace winnow {
namespace {

// The whole of a tile's work, as one task.
AttentionTask WholeTile(std::span<const Query> queries, Tile tile, int group) {
  const Query& first = queries[tile.first_query];
  Range& any = tile.seen_by_any = first.view;
  Range& all = tile.seen_by_all = first.view;
  for (int i = tile.first_query + 1; i <= tile.query(tile.columns - 1, group); ++i) {
    const Range view = queries[i].view;
    any = {std::min(any.begin, view.begin), std::max(any.end, view.end)};
    all = {std::max(all.begin, view.begin), std::min(all.end, view.end)};
  }
  const Range slots = first.dense() ? Range{any.begin / kSlotAlignment * kSlotAlignment, any.end}
                                    : Range{0, first.list.width * first.list.run_tokens};
  return {.tile = tile, .split = 0, .slots = slots};
}

}  // namespace

void FindRuns(std::span<const Query> queries, std::vector<Range>& runs) {
  runs.clear();
  for (int i = 0; std::cmp_less(i, queries.size()); ++i) {
    const Query& query = queries[i];
    if (query.output == nullptr) continue;
    if (i > 0 && query.item == queries[i - 1].item && query.dense() && queries[i - 1].dense()) {
      ++runs.back().end;
    } else {
      runs.push_back({i, i + 1});
    }
  }
}

void PlanAttention(std::span<const Query> queries, std::span<const Range> runs,
                   const AttentionPlanOptions& options, AttentionPlan& plan) {
  plan.tasks.clear();
  plan.merges.clear();
  int64_t total_slots = 0;
  for (const Range run : runs) {
    const int columns = run.size() * options.group;
    for (int column = 0; column < columns; column += options.tile_columns) {
      const Tile tile = {.first_query = run.begin + column / options.group,
                         .first_column = column % options.group,
                         .columns = std::min(options.tile_columns, columns - column),
                         .splits = 1};
      plan.tasks.push_back(WholeTile(queries, tile, options.group));
      total_slots += plan.tasks.back().slots.size();
    }
  }

  // Each tile gets its share of the tasks, rounded down so that they all run in one wave.
  int partials = 0;
  for (size_t i = 0, tiles = plan.tasks.size(); i < tiles; ++i) {
    auto [tile, split, slots] = plan.tasks[i];
    if (slots.size() == 0) continue;
    const auto share = static_cast<int>(int64_t{slots.size()} * options.target_tasks / total_slots);
    const int wanted = std::min(share, slots.size() / options.least_slots);
    if (wanted < 2) continue;
    const int length = RoundUp(CeilDiv(slots.size(), wanted), kSlotAlignment);
    tile.splits = CeilDiv(slots.size(), length);
    tile.first_partial = std::exchange(partials, partials + tile.splits);
    plan.merges.push_back(tile);
    for (; split < tile.splits; ++split) {
      const int begin = slots.begin + split * length;
      const AttentionTask task = {tile, split, {begin, std::min(begin + length, slots.end)}};
      (split == 0 ? plan.tasks[i] : plan.tasks.emplace_back()) = task;
    }
  }
}

}  // namespace winnow
