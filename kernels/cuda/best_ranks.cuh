// Keeps the best of a stream of keys, by a block of threads: as many as a stripe draws, and one
// more for its bar.
#pragma once

#include "kernels/cuda/radix_select.cuh"
#include "kernels/sampling.h"

namespace winnow::cuda {

// Keys that beat the worst one kept pile up, until there are enough to be worth a selection.
class BestRanks {
 public:
  static constexpr int kOffered = DrawShape::kChunkKeys / 32;  // By each thread at a time.

  struct Memory {
    SelectMemory select;
    uint64_t kept[Stripes::kMostDrawn + 1];
    int count;
  };

  // `pile` is shared, as DrawShape has it. A barrier must follow.
  __device__ BestRanks(Memory& memory, uint64_t* pile, int drawn)
      : memory_(memory), pile_(pile), wanted_(drawn + 1) {
    if (Thread() == 0) memory.count = 0;
  }

  // A priority of 0 is no key.
  template <typename Position>
  __device__ void Offer(const float (&priorities)[kOffered], const Position& position) {
    int passing = 0;
    for (const float priority : priorities) passing += priority >= least_;
    int end = passing > 0 ? atomicAdd(&memory_.count, passing) : 0;
#pragma unroll
    for (int i = 0; i < kOffered; ++i) {
      if (priorities[i] >= least_) pile_[end++] = KeyRank::Of(priorities[i], position(i));
    }
    if (__syncthreads_or(end > DrawShape::kMostPiled)) Cut();
  }

  // After the last offer. Calls `emit(nth, position)` for each key that is drawn, where `nth`
  // follows the positions, and returns the bar, or 0 if it drew them all.
  template <typename Emit>
  __device__ float Finish(const Emit& emit) {
    if (memory_.count > wanted_) Cut();
    const int count = memory_.count;
    uint64_t worst = count == wanted_ ? ~uint64_t{0} : 0;
    for (int i = 0; i < count; ++i) worst = pile_[i] < worst ? pile_[i] : worst;
    for (int own = Thread(); own < count; own += Threads()) {
      if (pile_[own] == worst) continue;
      const int position = KeyRank::Position(pile_[own]);
      int nth = worst != 0 && KeyRank::Position(worst) < position ? -1 : 0;
#pragma unroll 4
      for (int i = 0; i < count; ++i) nth += KeyRank::Position(pile_[i]) < position;
      emit(nth, position);
    }
    return KeyRank::Priority(worst);
  }

 private:
  __device__ void Cut() {
    const int count = memory_.count;
    if (count + Thread() < RoundUp(count, 4)) pile_[count + Thread()] = 0;
    ChooseBest(memory_.select, reinterpret_cast<const Four<uint64_t>*>(pile_), CeilDiv(count, 4),
               wanted_, [&](int slot, int index) { memory_.kept[slot] = pile_[index]; });

    uint32_t least = ~0U;
    for (int i = Lane(); i < wanted_; i += 32) {
      least = min(least, __float_as_uint(KeyRank::Priority(memory_.kept[i])));
    }
    least_ = __uint_as_float(__reduce_min_sync(kWholeWarp, least));
    for (int i = Thread(); i < wanted_; i += Threads()) pile_[i] = memory_.kept[i];
    if (Thread() == 0) memory_.count = wanted_;
    __syncthreads();
  }

  Memory& memory_;
  uint64_t* pile_;
  int wanted_;
  float least_ = kLeastShare;
};

}  // namespace winnow::cuda
