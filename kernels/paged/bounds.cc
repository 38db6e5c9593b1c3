// How much work and memory a call can need, from its shapes alone.
#include "kernels/paged/impl.h"

namespace winnow::paged {
namespace {

// Scoring takes as many rounds as it must to stay within this, unless one token needs more.
constexpr int64_t kScoringBytes = 512 << 20;

}  // namespace

int Plan::Impl::longest_view() const {
  const int capacity = batch.most_pages * batch.planner.geometry.page_tokens;
  return batch.window > 0 ? std::min(batch.window, capacity) : capacity;
}

// A window's first block may be cut.
int Plan::Impl::BlocksFor(int tokens) const {
  return CeilDiv(tokens, batch.planner.geometry.block_size) + (batch.window > 0 ? 1 : 0);
}

Bounds Plan::Impl::BoundsFor(int rows) const {
  const auto& [g, tiling] = batch.planner;
  const int run_tokens = std::min(rows, batch.most_tokens);
  Bounds bounds = {.work = {.rows = rows}, .most_written = run_tokens};
  Work& work = bounds.work;
  if (rows == 0 || batch.sequences == 0) return bounds;
  work.pieces = std::min(rows, rows / g.piece_tokens() + 2 * batch.sequences);
  work.units = std::min(rows, rows / g.unit_tokens() + batch.sequences);

  const int average = std::min(run_tokens, CeilDiv(rows, batch.sequences));
  if (selects() && batch.selector.samples) {
    bounds.most_stripes = batch.selector.StripesFor(g, {0, longest_view()}).count;
    work.scored = rows;
    const bool few = (options.has_prompts ? run_tokens : average) <= kMostSpeculativeTokens;
    bounds.fused = few && bounds.CanFuse(g, tiling, kScoringBytes);
  } else if (selects()) {
    const int reach = longest_view() + (batch.window > 0 ? run_tokens : 0);
    bounds.most_blocks = BlocksFor(longest_view());
    bounds.most_spans = CeilDiv(reach, kSpanTokens) + (batch.window > 0 ? 1 : 0);
    bounds.usual_scored = average > kMostSpeculativeTokens ? 1 : average;
    bounds.shared = batch.selector.shared;
    bounds.weighed = batch.selector.mass > 0;
    work.scored = rows;
    work.spans =
        int64_t{std::min(rows, rows / tiling.bundle_tokens + batch.sequences)} * bounds.most_spans;
  }

  bounds.listed = selects();
  if (batch.for_prompts.ForCall(run_tokens, batch.window).prefill_mass > 0 &&
      longest_view() > Prefill::kExactTokens) {
    work.bands = rows / kBandTokens + 2 * std::min(batch.sequences, rows / kBandTokens);
    bounds.most_probed = longest_view();
  }

  // Every width from that of one token to that of the longest run may occur.
  const int columns = rows * tiling.heads_per_kv;
  const int slots = g.block_size * BlocksFor(most_read());
  const int cut_tiles = batch.sequences * (work.bands > 0 ? 3 : 1);
  const Width of_one = tiling.WidthFor(tiling.heads_per_kv);
  for (const Width width : {kNarrow, kWide}) {
    if (width < of_one || width > tiling.WidthFor(int64_t{run_tokens} * tiling.heads_per_kv))
      continue;
    const auto [tile_columns, target] = tiling.kernels[width];
    int64_t tiles = rows * tiling.TilesPerToken(width);
    if (!selects() || width != of_one) {
      tiles = std::min<int64_t>(tiles, columns / tile_columns + cut_tiles);
    }
    const int64_t splits = std::max(1, std::min(target, slots / tiling.least_slots));
    work.tasks[width] = static_cast<int>(std::min(tiles * splits, tiles + target));
    if (splits == 1) continue;
    work.merged = std::min(columns, work.merged + target / 2 * tile_columns);
    work.partials += static_cast<int>(std::min<int64_t>(columns * splits, target * tile_columns));
  }
  return bounds;
}

WorkspaceLayout::WorkspaceLayout(const Plan& plan, const Bounds& bounds, Listing listing)
    : list_width(static_cast<int>(plan.ListWidth(listing))),
      band_width(CeilDiv(bounds.most_probed, kGroupTokens)) {
  const auto& [g, tiling] = plan.impl().batch.planner;
  const auto after = [](int64_t start, int64_t bytes) { return RoundUp(start + bytes, 256); };
  const int64_t lists = int64_t{bounds.work.scored} * g.kv_heads;
  const int64_t list_bytes = lists * list_width * 4;
  // A caller who wants the lists has brought memory for them.
  const int64_t unreported_bytes = listing == Listing::kNone ? list_bytes : 0;
  const int64_t token_bytes = bounds.ScoredTokenBytes(g, tiling.heads_per_kv);
  const int64_t round_tokens = std::max<int64_t>(1, kScoringBytes / token_bytes);

  lse = after(partials, bounds.PartialsBytes(g));
  list_indices = after(lse, int64_t{bounds.work.rows} * g.kv_heads * tiling.heads_per_kv * 4);
  list_pages = after(list_indices, unreported_bytes);
  weights = after(list_pages, list_bytes);
  bars = after(weights, bounds.most_stripes > 0 ? unreported_bytes : 0);
  const int64_t band_lists = int64_t{bounds.work.bands} * g.kv_heads;
  band_groups =
      after(bars, lists * bounds.most_stripes * tiling.heads_per_kv * int{sizeof(HeadBar)});
  band_pages = after(band_groups, band_lists * band_width * 4);
  band_skipped = after(band_pages, band_lists * band_width * 4);
  scoring = after(band_skipped, band_lists * 4);
  end = scoring + std::min<int64_t>(bounds.work.scored, round_tokens) * token_bytes;
  if (bounds.fused) end += bounds.StripeResultsBytes(g, tiling.heads_per_kv);
  if (bounds.work.bands == 0) return;
  const int64_t band_bytes =
      ProbeBytes(int64_t{g.kv_heads} * tiling.heads_per_kv, bounds.most_probed);
  const auto round_bands = std::clamp<int64_t>(kScoringBytes / band_bytes, 1, bounds.work.bands);
  end = std::max(end, scoring + round_bands * band_bytes);
}

}  // namespace winnow::paged
