// Exact top-k without sorting. Ties go to the lower index.
#pragma once

#include <array>
#include <span>

#include "kernels/cpu/primitives/element.h"
#include "kernels/selection/rank.h"

namespace winnow::cpu {

template <typename T>
auto Rank(T score) {
  return RankOf(static_cast<Wide<T>>(score));
}

// Writes `first` plus the index of each of the k best scores, ascending.
template <typename T>
void ChooseBest(std::span<const T> scores, int k, int first, int* chosen) {
  using Key = decltype(Rank(scores[0]));
  if (k == 0) return;

  // Find the k-th best rank a byte at a time, and with it how many of its ties are taken.
  Key threshold = 0;
  Key known = 0;
  int ties = k;
  for (int shift = 8 * sizeof(Key) - 8; shift >= 0; shift -= 8) {
    std::array<int, 256> counts{};
    for (const T score : scores) {
      const Key rank = Rank(score);
      counts[(rank >> shift) & 255] += (rank & known) == threshold;
    }
    Key digit = 255;
    while (counts[digit] < ties) ties -= counts[digit--];
    threshold |= digit << shift;
    known |= Key{255} << shift;
  }

  for (int index = first; const T score : scores) {
    const Key rank = Rank(score);
    if (rank > threshold || (rank == threshold && ties-- > 0)) *chosen++ = index;
    ++index;
  }
}

}  // namespace winnow::cpu
