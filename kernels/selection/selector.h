// How a budget falls on what a query token sees. See docs/selection.md.
#pragma once

#include "kernels/selection/bands.h"
#include "kernels/selection/stripes.h"

namespace winnow {

// A token reads a list of *entries*: single tokens if it samples, and otherwise blocks.
struct Pick {
  Range entries;     // Those in view.
  Range candidates;  // Those that compete. The others hold sinks or recent tokens.
  int count;         // The length of the list. A list of tokens may have gaps.
  int tokens;        // What it holds.
  int shift = 0;     // log2 of the tokens in an entry.
  int stripes = 0;   // If it samples, and is not exact.

  constexpr bool exact() const { return count == entries.size(); }
};

// A valid Selection, with its defaults filled in. As it stands here, it reads everything.
struct Selector {
  // A token's budget is the larger of these two.
  int budget = kMaxTokens;
  double ratio = 0;
  int sinks = 0;
  int recent = 0;
  float mass = 0;          // 0 for none.
  float prefill_mass = 0;  // Likewise. With it, the others say to read everything.
  bool shared = false;
  bool samples = false;

  // For a call with this many tokens of a sequence. Few would take as long to probe as to attend.
  constexpr Selector ForCall(int64_t tokens, int window) const {
    return prefill_mass > 0 && (tokens < kBandTokens || window > 0) ? Selector{} : *this;
  }

  // log2 of the tokens in an entry.
  constexpr int EntryShift(const Geometry& g) const { return samples ? 0 : g.block_shift(); }

  // The most tokens that a query can see and still read them all.
  constexpr int exact_tokens() const { return ratio < 1 ? budget : kMaxTokens; }

  constexpr int BudgetFor(int tokens) const {
    if (tokens <= exact_tokens()) return tokens;
    return std::clamp(static_cast<int>(ratio * tokens), budget, tokens - 1);
  }

  // The entries that compete for any query that sees a part of this range, up to its end at most.
  constexpr Range Candidates(const Geometry& g, Range view) const {
    const int shift = EntryShift(g);
    const auto ceiling = [&](int tokens) { return (tokens + (1 << shift) - 1) >> shift; };
    const int first = std::clamp(ceiling(sinks), view.begin >> shift, ceiling(view.end));
    return {first, std::max(first, (view.end - recent) >> shift)};
  }

  // If it samples, and the view is longer than the budget.
  constexpr Stripes StripesFor(const Geometry& g, Range view) const {
    const int rest = BudgetFor(view.size()) - sinks - recent;
    const int count = CeilDiv(rest, Stripes::kMostDrawn);
    return {view, Candidates(g, view), count, rest / count};
  }

  constexpr Pick PickFor(const Geometry& g, Range view) const {
    const Range entries = samples ? view : view.pieces(g.block_size);
    Pick pick = {entries, Candidates(g, view), entries.size(), view.size(), EntryShift(g)};
    if (view.size() <= exact_tokens()) return pick;
    if (samples) {
      const Stripes stripes = StripesFor(g, view);
      return {entries, pick.candidates, BudgetFor(view.size()), stripes.KeysRead(),
              0,       stripes.count};
    }
    // The last block counts for the tokens that it has, and every other in full.
    const int last = view.end - (entries.end - 1) * g.block_size;
    const int others = (BudgetFor(view.size()) - last) >> g.block_shift();
    pick.count = others + 1;
    pick.tokens = others * g.block_size + last;
    return pick;
  }
};

}  // namespace winnow
