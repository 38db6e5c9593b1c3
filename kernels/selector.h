// How a budget falls on a query token's blocks. See docs/selection.md.
#pragma once

#include "kernels/geometry.h"

namespace winnow {

struct Pick {
  Range blocks;      // Those in view.
  Range candidates;  // Those that compete. The others hold sinks or recent tokens.
  int count;         // How many to read, in all.
  int tokens;        // What they hold.

  constexpr bool exact() const { return count == blocks.size(); }
};

// A valid Selection, with its defaults filled in. As it stands here, it reads everything.
struct Selector {
  // A token's budget is the larger of these two.
  int budget = kMaxTokens;
  double ratio = 0;
  int sinks = 0;
  int recent = 0;
  float mass = 0;  // 0 for none.
  bool shared = false;

  // The most tokens that a query can see and still read them all.
  constexpr int exact_tokens() const { return ratio < 1 ? budget : kMaxTokens; }

  constexpr int BudgetFor(int tokens) const {
    if (tokens <= exact_tokens()) return tokens;
    return std::clamp(static_cast<int>(ratio * tokens), budget, tokens - 1);
  }

  // The blocks that compete for any query that sees a part of this range, up to its end at most.
  constexpr Range Candidates(const Geometry& g, Range view) const {
    const int first = std::clamp(CeilDiv(sinks, g.block_size), view.begin >> g.block_shift(),
                                 CeilDiv(view.end, g.block_size));
    return {first, std::max(first, (view.end - recent) >> g.block_shift())};
  }

  constexpr Pick PickFor(const Geometry& g, Range view) const {
    const Range blocks = view.pieces(g.block_size);
    Pick pick = {blocks, Candidates(g, view), blocks.size(), view.size()};
    if (view.size() <= exact_tokens()) return pick;
    // The last block counts for the tokens that it has, and every other in full.
    const int last = view.end - (blocks.end - 1) * g.block_size;
    const int others = (BudgetFor(view.size()) - last) >> g.block_shift();
    pick.count = others + 1;
    pick.tokens = others * g.block_size + last;
    return pick;
  }
};

}  // namespace winnow
