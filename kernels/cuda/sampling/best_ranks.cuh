// Keeps the best of a stream of keys, by a block of threads: as many as a stripe draws, and one
// more for its bar.
#pragma once

#include "kernels/cuda/primitives/numeric.cuh"
#include "kernels/cuda/tuning.h"
#include "kernels/selection/sampling.h"

namespace winnow::cuda {

// A histogram of the priorities gives a *floor* that enough keys have reached. Keys below it are
// dropped at once, and the others pile up. In the end few are left to be sorted.
class BestRanks {
 public:
  static constexpr int kOffered = DrawShape::kChunkKeys / 32;  // By each thread at a time.
  static constexpr int kPile = 1024;
  static constexpr int kBuckets = 128;

  struct Memory {
    // A thread may add its keys if the first of them fits.
    uint64_t pile[kPile + kOffered];
    uint64_t best[Stripes::kMostDrawn + 1];
    union {
      alignas(16) int counts[PriorityBins::kCount];
      uint16_t by_bucket[kPile + kOffered];  // Places in the pile, while it is sorted.
    };
    // Where each bucket lies in that.
    alignas(16) int starts[kBuckets];
    alignas(16) int ends[kBuckets];
    int piled;
    int sorted;
  };

  // A barrier must follow.
  __device__ BestRanks(Memory& memory, int drawn) : memory_(memory), wanted_(drawn + 1) {
    Clear(0);
  }

  // A priority of 0 is no key.
  template <typename Position>
  __device__ void Offer(const float (&priorities)[kOffered], const Position& position,
                        bool raises_floor) {
    Count(priorities);
    if (raises_floor) {
      __syncthreads();
      RaiseFloor();
    }
    for (float least = floor_; __syncthreads_or(!AddToPile(priorities, position, least));) Shrink();
  }

  // After the last offer. `best` then has the highest ranks, in order. It is a counting sort into
  // buckets of an eighth of an octave, and then each key is compared with its bucket's.
  __device__ void Sort() {
    ForEachPiled([&](int /*place*/, int bucket) { atomicAdd(&memory_.ends[bucket], 1); });
    if (UniformWarp() == 0) LayOutBuckets();
    __syncthreads();
    ForEachPiled([&](int place, int bucket) {
      if (memory_.starts[bucket] >= wanted_) return;
      memory_.by_bucket[atomicAdd(&memory_.ends[bucket], 1)] = place;
    });
#pragma unroll 1
    for (int own = Thread(); own < memory_.sorted; own += Threads()) {
      const uint64_t rank = memory_.pile[memory_.by_bucket[own]];
      const Range mates = {memory_.starts[Bucket(rank)], memory_.ends[Bucket(rank)]};
      int better = mates.begin;
#pragma unroll 4
      for (int other = mates.begin; other < mates.end; ++other) {
        better += memory_.pile[memory_.by_bucket[other]] > rank;
      }
      if (better < wanted_) memory_.best[better] = rank;
    }
    __syncthreads();
  }

 private:
  static constexpr float kNoFloor = PriorityBins::Floor(0);

  __device__ void Clear(int piled) {
#pragma unroll 1
    for (int i = Thread(); i < PriorityBins::kCount / 4; i += Threads()) {
      reinterpret_cast<int4*>(memory_.counts)[i] = {};
    }
    static_assert(kBuckets <= 32 * DrawShape::kMinWarps);
    if (Thread() < kBuckets) memory_.ends[Thread()] = 0;
    if (Thread() < kOffered) memory_.pile[kPile + Thread()] = 0;
    if (Thread() == 0) memory_.piled = piled;
  }

  // Once there is a floor, a thread seldom has two keys above it, and so counts only its best.
  __device__ void Count(const float (&priorities)[kOffered]) {
    const auto count = [&](float priority) {
      atomicAdd(&memory_.counts[max(0, PriorityBins::Of(priority))], 1);
    };
    float top = 0;
    for (const float priority : priorities) top = fmaxf(top, priority);
    if (top < floor_) return;
    if (floor_ > kNoFloor) return count(top);
#pragma unroll
    for (const float priority : priorities) count(priority);
  }

  // Those of at least `least`, which then becomes too high for any. False if they do not fit.
  template <typename Position>
  __device__ bool AddToPile(const float (&priorities)[kOffered], const Position& position,
                            float& least) {
    int passing = 0;
    for (const float priority : priorities) passing += priority >= least;
    const int first = passing > 0 ? AddTo(SharedAddress(&memory_.piled), passing) : 0;
    if (first >= kPile) return false;
    uint32_t next = SharedAddress(memory_.pile + first);
#pragma unroll
    for (int i = 0; i < kOffered; ++i) {
      StoreIf(priorities[i] >= least, next, KeyRank::Of(priorities[i], position(i)));
      if (priorities[i] >= least) next += sizeof(uint64_t);
    }
    least = kInfinity;
    return true;
  }

  // The highest lane whose count, with those of the lanes above, is what is needed; or else lane 0.
  // It takes those above off `needed`.
  __device__ static int Crossing(int count, int& needed) {
    const int from_here = SumFromLane(count);
    const int lane =
        31 - __clz(static_cast<int>(__ballot_sync(kWholeWarp, from_here >= needed) | 1));
    needed -= __shfl_sync(kWholeWarp, from_here - count, lane);
    return lane;
  }
  // Over this lane and those above it.
  __device__ static int SumFromLane(int count) {
    for (int distance = 1; distance < 32; distance *= 2) {
      const int above = __shfl_down_sync(kWholeWarp, count, distance);
      if (Lane() + distance < 32) count += above;
    }
    return count;
  }

  // Each warp does this for itself: first among runs of 32 bins, and then within one.
  __device__ void RaiseFloor() {
    static_assert(PriorityBins::kCount == 32 * 32);
    const auto* own = reinterpret_cast<const int4*>(memory_.counts + 32 * Lane());
    int sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int4 four = own[i ^ Lane() % 8];
      sum += four.x + four.y + four.z + four.w;
    }
    int needed = wanted_;
    const int first = 32 * Crossing(sum, needed);
    const int bin = first + Crossing(memory_.counts[first + Lane()], needed);
    floor_ = fmaxf(floor_, PriorityBins::Floor(bin));
  }

  // Counted from the floor, and negative below it.
  __device__ int Bucket(uint64_t rank) const {
    const int above = __float_as_int(KeyRank::Priority(rank)) - __float_as_int(floor_);
    return min(above >> PriorityBins::kShift, kBuckets - 1);
  }
  // Calls `body(place, bucket)` for those that have reached the floor, and ends with a barrier.
  template <typename Body>
  __device__ void ForEachPiled(const Body& body) const {
    const int piled = min(memory_.piled, kPile + kOffered);
    constexpr int kLoads = 4;  // In flight, per thread.
#pragma unroll 1
    for (int first = Thread(); first < piled; first += kLoads * Threads()) {
      int buckets[kLoads];
      for (int i = 0, place = first; i < kLoads; ++i, place += Threads()) {
        buckets[i] = place < piled ? Bucket(memory_.pile[place]) : -1;
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (buckets[i] >= 0) body(first + i * Threads(), buckets[i]);
      }
    }
    __syncthreads();
  }
  // By one warp, from the counts in `ends`. The highest bucket comes first.
  __device__ void LayOutBuckets() {
    static_assert(kBuckets == 4 * 32);
    const int4 counts = reinterpret_cast<const int4*>(memory_.ends)[Lane()];
    const int end = SumFromLane(counts.x + counts.y + counts.z + counts.w);
    int4 starts = {end - counts.x};
    starts.y = starts.x - counts.y;
    starts.z = starts.y - counts.z;
    starts.w = starts.z - counts.w;
    reinterpret_cast<int4*>(memory_.starts)[Lane()] = starts;
    reinterpret_cast<int4*>(memory_.ends)[Lane()] = starts;
    // The buckets that are sorted end at the first border that leaves enough before it.
    int border = Lane() == 0 ? end : INT_MAX;
    for (const int start : {starts.x, starts.y, starts.z, starts.w}) {
      if (start >= wanted_) border = start;
    }
    border = __reduce_min_sync(kWholeWarp, border);
    if (Lane() == 0) memory_.sorted = border;
  }

  // For a pile that is full. Only its best stay.
  __device__ void Shrink() {
    Sort();
    for (int i = Thread(); i < wanted_; i += Threads()) memory_.pile[i] = memory_.best[i];
    floor_ = KeyRank::Priority(memory_.best[wanted_ - 1]);
    Clear(wanted_);
    __syncthreads();
  }

  Memory& memory_;
  int wanted_;
  float floor_ = kNoFloor;
};

}  // namespace winnow::cuda
