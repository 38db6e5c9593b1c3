// How a budget falls on a query token's keys when they are sampled. See docs/selection.md.
#pragma once

#include "kernels/geometry.h"

namespace winnow {

// The candidates from which one draw is made.
struct Stripe {
  int number;
  int first_group;
  int step;  // From one of its groups to the next.
  int groups;
  int keys;

  constexpr int Group(int nth) const { return first_group + nth * step; }
};

// The *fixed* keys, which are the sinks and the recent ones, are always read. The others are the
// *candidates*. Their groups are dealt to stripes in turn, and each stripe draws keys of its own.
struct Stripes {
  static constexpr int kMostDrawn = 128;
  // Every so many of a stripe's groups are *surveyed*, for an estimate of the whole mass.
  static constexpr int kSurveyStep = 8;

  Range view;
  Range candidates;
  int count;
  int drawn;  // By each stripe that has so many.

  // For a token that reads all that it sees.
  static constexpr Stripes None(Range view) { return {view, {view.end, view.end}, 1, 0}; }

  constexpr int fixed() const { return view.size() - candidates.size(); }
  constexpr int FixedKey(int nth) const {
    const int position = view.begin + nth;
    return position < candidates.begin ? position : position + candidates.size();
  }

  // Any past the last has no groups.
  constexpr Stripe operator[](int number) const {
    const Range all = candidates.pieces(kGroupTokens);
    const int offset = number - all.begin % count;
    Stripe stripe = {number, all.begin + offset + (offset < 0 ? count : 0), count, 0, 0};
    if (number >= count || candidates.size() == 0 || stripe.first_group >= all.end) return stripe;
    stripe.groups = CeilDiv(all.end - stripe.first_group, count);
    // Only the first and the last of its groups can hold anything but candidates.
    const int first = stripe.first_group * kGroupTokens;
    const int end = (stripe.Group(stripe.groups - 1) + 1) * kGroupTokens;
    stripe.keys = stripe.groups * kGroupTokens - std::max(0, candidates.begin - first) -
                  std::max(0, end - candidates.end);
    return stripe;
  }

  constexpr int KeysRead() const {
    if (candidates.size() / count >= kMostDrawn + 2 * kGroupTokens) return fixed() + count * drawn;
    int keys = fixed();
    for (int stripe = 0; stripe < count; ++stripe) keys += std::min(drawn, (*this)[stripe].keys);
    return keys;
  }
};

}  // namespace winnow
