// Radix selection, for blocks and for the top_k operator.
#include <algorithm>
#include <array>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/element.h"
#include "kernels/rank.h"

namespace winnow::cpu {
namespace {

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

}  // namespace

void Select(const StepParams& params) {
  const Geometry& g = params.geometry;
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (const Query& query : params.queries) {
    for (int head = 0; head < g.kv_heads; ++head) {
      if (!query.scored() || query.dense()) continue;
      const Range blocks = query.scoring.blocks;
      const int width = query.list.width;
      int* indices = query.list.indices_of(head);
      ChooseBest(
          std::span<const float>(query.scoring.scores_of(head) + blocks.begin, blocks.size()),
          width, blocks.begin, indices);
      std::transform(indices, indices + width, query.list.addresses_of(head),
                     [&](int block) { return query.pages[block] + g.head_offset(head); });
    }
  }
}

void Run(const TopKParams& params) {
  ForFloatType(params.dtype, [&]<typename T>() {
    const auto* scores = static_cast<const T*>(params.scores);
#pragma omp parallel for schedule(guided)
    for (int segment = 0; segment < params.segments; ++segment) {
      const int first = params.offsets[segment];
      const Range results = {params.result_offsets[segment], params.result_offsets[segment + 1]};
      const std::span indices(params.indices + results.begin, results.size());
      ChooseBest(std::span(scores + first, scores + params.offsets[segment + 1]), results.size(),
                 first, indices.data());
      if (params.sorted) {
        std::ranges::sort(indices, {}, [&](int i) { return std::pair(~Rank(scores[i]), i); });
      }
      std::ranges::transform(indices, static_cast<T*>(params.values) + results.begin,
                             [&](int i) { return scores[i]; });
    }
  });
}

}  // namespace winnow::cpu
