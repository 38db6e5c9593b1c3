// A stripe's priorities, and what it drew.
#pragma once

#include "kernels/cuda/sampling/best_ranks.cuh"
#include "kernels/cuda/selection/scoring.cuh"
#include "kernels/selection/sampled_query.h"

namespace winnow::cuda {

// In place, for the keys at `position(i)`, which come in aligned fours. Any that is no candidate
// gets 0.
template <typename Position>
__device__ void SharesToPriorities(const SampledQuery& query, bool all_candidates, Range candidates,
                                   const Position& position, float (&x)[BestRanks::kOffered]) {
#pragma unroll
  for (int first = 0; first < BestRanks::kOffered; first += 4) {
    const std::array<float, 4> lots = query.lots.FourFrom(position(first));
    for (int i = 0; i < 4; ++i) {
      x[first + i] = __fmul_rn(fmaxf(x[first + i], kLeastShare), Inverse(lots[i]));
    }
  }
  if (!__all_sync(kWholeWarp, all_candidates)) {
#pragma unroll
    for (int i = 0; i < BestRanks::kOffered; ++i)
      x[i] = candidates.contains(position(i)) ? x[i] : 0;
  }
  if (query.attends) return;
#pragma unroll
  for (int i = 0; i < BestRanks::kOffered; ++i) {
    if (x[i] > 0) query.priority(position(i)) = x[i];
  }
}

struct DrawnKeys {
  const SampledQuery& query;
  Stripe stripe;
  const uint64_t* ranks;  // The highest first.
  const float* log_totals;
  const Quartet* quartets;

  __device__ int count() const { return min(query.stripes.drawn, stripe.keys); }
  __device__ int position(int nth) const { return KeyRank::Position(ranks[nth]); }

  // Only a stripe that left some keys has a bar.
  __device__ bool has_bar() const { return stripe.keys > query.stripes.drawn; }
  __device__ HeadBar bar(int member) const {
    return {log_totals[member] + Log(KeyRank::Priority(ranks[query.stripes.drawn])),
            __fmul_rn(kNoise, quartets[member / 4].heads[member % 4].loudness)};
  }

  // By the block. It fills the stripe's part of the read list, with weights of 1.
  // `place(nth)` says where in that part each key goes.
  template <typename Place>
  __device__ void List(const Place& place) const {
    const Stripes& stripes = query.stripes;
    query.NoteFixedKeys(stripe.number * Threads() + Thread(), stripes.count * Threads());
    for (int nth = Thread(); nth < stripes.drawn && query.attends; nth += Threads()) {
      const bool taken = nth < count();
      query.SetEntry(stripe.number * stripes.drawn + (taken ? place(nth) : nth),
                     taken ? position(nth) : -1);
    }
  }
};

}  // namespace winnow::cuda
