// One call of the kernels: a batch, and what the host knows of it.
#pragma once

#include <span>

#include "kernels/selection/scored_query.h"

namespace winnow {

// A grid has a dimension of tokens.
inline constexpr int64_t kMostRoundTokens = 1 << 15;
// Longer runs are taken for prompts.
inline constexpr int kMostSpeculativeTokens = 16;

// Which kernels are launched, and on what grids, follows from this alone. The library knows only
// shapes, so its bounds are loose, and thread blocks that find no work leave at once.
struct Bounds {
  Work work;             // At least the plan's. With no pieces or no rows, that half is skipped.
  int most_written = 0;  // Tokens that one sequence appends.
  int most_blocks = 0;   // In the view of a token that scores blocks. 0 if there is none.
  int most_stripes = 0;  // Of a token that samples. Likewise.
  int most_sets = 0;     // Of the hot tokens of a fetched one. Likewise.
  int most_spans = 0;    // Of a scored run.
  int most_probed = 0;   // Tokens that a query of sparse prefill sees.
  int usual_scored = 1;  // Tokens in a scored run. This one is only a hint.
  bool shared = false;   // Whether any descriptor may be so.
  bool weighed = false;
  bool listed = false;
  // Each stripe attends over what it draws, and the plan's tasks go unused. All tokens then sample,
  // or are few and read all that they see. None is fetched or weighed.
  bool fused = false;

  constexpr int64_t PartialsBytes(const Geometry& g) const {
    return int64_t{work.partials} * g.kv_heads * PagedBatch::PartialFloats(g) * int{sizeof(float)};
  }
  constexpr int64_t ScoredTokenBytes(const Geometry& g, int heads_per_kv) const {
    return ScoringScratch::TokenBytes(g.kv_heads, heads_per_kv, most_blocks);
  }
  // The stripes' partial results, if it is fused. They follow the tokens in the scratch memory.
  constexpr int64_t StripeResultsBytes(const Geometry& g, int heads_per_kv) const {
    return int64_t{work.rows} * g.kv_heads * heads_per_kv * most_stripes *
           PagedBatch::PartialFloats(g) * int{sizeof(float)};
  }
  constexpr bool CanFuse(const Geometry& g, const Tiling& tiling, int64_t scratch_bytes) const {
    return tiling.fuses && most_stripes > 0 && work.rows <= kMostRoundTokens &&
           work.scored * ScoredTokenBytes(g, tiling.heads_per_kv) +
                   StripeResultsBytes(g, tiling.heads_per_kv) <=
               scratch_bytes;
  }
};

struct PagedCall {
  PagedBatch batch;
  Bounds bounds;
  std::span<std::byte> scratch;  // For scoring. It holds at least one token, and one band's probes.

  // Calls `body(const ScoringScratch&)` for each round of scoring.
  template <typename Body>
  void ForEachRound(const Body& body) const {
    if (bounds.work.scored == 0) return;
    const int64_t bytes = bounds.ScoredTokenBytes(batch.geometry(), batch.tiling.heads_per_kv);
    const int tokens = std::min(std::ssize(scratch) / bytes, kMostRoundTokens);
    const Range all = {0, bounds.work.scored};
    for (int round = 0; round * tokens < all.end; ++round) {
      body(ScoringScratch{scratch.data(), bytes, bounds.most_blocks, all.within(round, tokens)});
    }
  }
};

}  // namespace winnow
