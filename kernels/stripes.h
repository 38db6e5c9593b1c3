// How a budget falls on a query token's keys when they are sampled. See docs/selection.md.
#pragma once

#include "kernels/geometry.h"

namespace winnow {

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

  constexpr int fixed() const { return view.size() - candidates.size(); }
  constexpr int FixedKey(int nth) const {
    const int position = view.begin + nth;
    return position < candidates.begin ? position : position + candidates.size();
  }

  // A stripe's nth group, and how many it has.
  constexpr int Group(int stripe, int nth) const {
    const int first = candidates.begin / kGroupTokens;
    return first + (stripe + count - first % count) % count + nth * count;
  }
  constexpr int Groups(int stripe) const {
    return CeilDiv(CeilDiv(candidates.end, kGroupTokens) - Group(stripe, 0), count);
  }

  // Only the first and the last of its groups can hold anything but candidates.
  constexpr int Keys(int stripe) const {
    const int groups = Groups(stripe);
    const auto in = [&](int nth) {
      return candidates.within(Group(stripe, nth), kGroupTokens).size();
    };
    if (groups <= 1) return groups == 0 ? 0 : in(0);
    return in(0) + (groups - 2) * kGroupTokens + in(groups - 1);
  }

  constexpr int KeysRead() const {
    if (candidates.size() / count >= kMostDrawn + 2 * kGroupTokens) return fixed() + count * drawn;
    int keys = fixed();
    for (int stripe = 0; stripe < count; ++stripe) keys += std::min(drawn, Keys(stripe));
    return keys;
  }
};

}  // namespace winnow
