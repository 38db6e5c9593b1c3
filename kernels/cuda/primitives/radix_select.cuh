// Exact top-k without sorting, by one block whose size is a power of two. Ties go to the lower
// index.
#pragma once

#include <cub/warp/warp_scan.cuh>
#include <cuda/atomic>

#include "kernels/cuda/primitives/numeric.cuh"
#include "kernels/cuda/tuning.h"
#include "kernels/selection/rank.h"

namespace winnow::cuda {

// Ranks come in fours. Those that only fill up the last are 0, and so lose every tie.
template <typename Rank>
struct alignas(16) Four {
  Rank ranks[4];
};

// Where the chosen ranks end. Shifted right by `shift`, all above `prefix` are chosen, and the
// first `wanted` of those that equal it.
template <typename Rank>
struct Boundary {
  Rank prefix;
  int shift;
  int wanted;
  bool settled;
};

struct SelectMemory {
  int4 bins[SelectShape::kMaxThreads];
  int warp_counts[32];
  int3 found;  // A bin, how many of its ranks are wanted, and how many it has.
  cub::WarpScan<int>::TempStorage scan;
};

// The sums of a count per warp: before this warp, and in all. It takes one barrier.
__device__ inline int2 SumOverWarps(SelectMemory& memory, int in_warp) {
  if (Lane() == 0) memory.warp_counts[Warp()] = in_warp;
  __syncthreads();
  const int count = Lane() < Threads() / 32 ? memory.warp_counts[Lane()] : 0;
  return make_int2(__reduce_add_sync(kWholeWarp, Lane() < Warp() ? count : 0),
                   __reduce_add_sync(kWholeWarp, count));
}

// Fixes the next digit of the boundary, with four bins per thread. They must be empty, and are
// left so.
template <typename Rank>
__device__ void Narrow(SelectMemory& memory, const Four<Rank>* fours, int count,
                       Boundary<Rank>& boundary) {
  const int bits = min(__ffs(4 * Threads()) - 1, boundary.shift);
  const int shift = boundary.shift - bits;
  // Bins count down from the highest digit.
  const Rank highest = boundary.prefix << bits | ((1 << bits) - 1);
#pragma unroll 2
  for (int i = Thread(); i < count; i += Threads()) {
    const Four<Rank> four = fours[i];
    for (const Rank rank : four.ranks) {
      const Rank bin = highest - (rank >> shift);
      if (bin < Rank{1} << bits) atomicAdd(reinterpret_cast<int*>(memory.bins) + bin, 1);
    }
  }
  __syncthreads();

  const int4 bins = memory.bins[Thread()];
  memory.bins[Thread()] = {};
  const int own = bins.x + bins.y + bins.z + bins.w;
  const int in_warp = __reduce_add_sync(kWholeWarp, own);

  // Only the warp in whose bins `wanted` is reached has to look closer.
  int wanted = boundary.wanted - SumOverWarps(memory, in_warp).x;
  if (0 < wanted && wanted <= in_warp) {
    int before = 0;
    cub::WarpScan<int>(memory.scan).ExclusiveSum(own, before);
    wanted -= before;
    const int counts[] = {bins.x, bins.y, bins.z, bins.w};
    int3 found = {};
    for (int i = 0; i < 4; wanted -= counts[i++]) {
      if (0 < wanted && wanted <= counts[i]) found = {4 * Thread() + i, wanted, counts[i]};
    }
    if (found.y > 0) memory.found = found;
  }
  __syncthreads();
  const int3 found = memory.found;
  boundary = {highest - found.x, shift, found.y, found.y == found.z || shift == 0};
}

// Calls `emit(slot, index)` for each of the k best ranks in `count` fours, with slots from 0 to
// k - 1 in order of index. It begins and ends with a barrier.
template <typename Rank, typename Emit>
__device__ void ChooseBest(SelectMemory& memory, const Four<Rank>* fours, int count, int k,
                           const Emit& emit) {
  memory.bins[Thread()] = {};
  __syncthreads();
  Boundary<Rank> boundary = {0, 8 * sizeof(Rank), k, false};
  while (!boundary.settled) Narrow(memory, fours, count, boundary);

  // A thread now takes consecutive fours. An odd number keeps the threads' banks apart.
  constexpr int kMostFours = 7;
  const int run = min(kMostFours, CeilDiv(count, Threads()) | 1);
  // One scan counts the ranks above the boundary, and in its upper half those on it.
  constexpr int kTie = 1 << 16;
  static_assert(4 * kMostFours * SelectShape::kMaxThreads < kTie / 2);
  int better = 0;
  int ties = 0;
  for (int first = run * Thread(); first < count + run * Thread(); first += run * Threads()) {
    uint32_t above = 0;
    uint32_t on = 0;
#pragma unroll 1
    for (int i = min(first + run, count) - 1; i >= first; --i) {
      const Four<Rank> four = fours[i];
      for (int j = 3; j >= 0; --j) {
        above = 2 * above + (four.ranks[j] >> boundary.shift > boundary.prefix);
        on = 2 * on + (four.ranks[j] >> boundary.shift == boundary.prefix);
      }
    }
    int before = 0;
    int in_warp = 0;
    cub::WarpScan<int>(memory.scan)
        .ExclusiveSum(__popc(above) + kTie * __popc(on), before, in_warp);
    const int2 warps = SumOverWarps(memory, in_warp);
    before += warps.x;

    int tie = ties + before / kTie;
    int slot = better + before % kTie + min(tie, boundary.wanted);
    for (uint32_t left = above | on; left != 0; left &= left - 1) {
      const int bit = __ffs(static_cast<int>(left)) - 1;
      if ((above >> bit & 1) != 0 || tie++ < boundary.wanted) emit(slot++, 4 * first + bit);
    }
    better += warps.y % kTie;
    ties += warps.y / kTie;
    __syncthreads();
  }
}

// One block's part of a row that is cut into equal slices.
template <typename Rank>
struct Slice {
  int number;
  int length;  // A multiple of 4.
  // The row's scratch: a rank and an index for each of its own, in whole fours, and a counter that
  // starts at 0.
  Rank* ranks;
  int* indices;
  int* arrivals;

  __device__ int begin() const { return number * length; }
  __device__ int size(int row) const { return min(length, row - begin()); }
};

// Each block finds the best k of its slice, whose ranks are `own`, and the last to do so finds the
// best of those. That one returns true, and each of its threads can read every Threads()th index
// in `best`, from its own number on.
template <typename Rank>
__device__ bool ChooseAcrossSlices(const Slice<Rank>& slice, const Four<Rank>* own, int row, int k,
                                   int* best) {
  __shared__ SelectMemory memory;
  const bool whole = row <= slice.length;
  const int room = RoundUp(min(k, slice.length), 4);
  const int kept = min(k, slice.size(row));
  const int64_t first = int64_t{slice.number} * room;
  ChooseBest(memory, own, CeilDiv(slice.size(row), 4), kept, [&](int slot, int index) {
    if (whole) return void(best[slot] = index);
    slice.ranks[first + slot] = own[index / 4].ranks[index % 4];
    slice.indices[first + slot] = slice.begin() + index;
  });
  if (whole) return true;

  if (kept + Thread() < RoundUp(kept, 4)) slice.ranks[first + kept + Thread()] = 0;
  __syncthreads();
  const int others = (row - 1) / slice.length;
  const auto last_to_arrive = [&] {
    ::cuda::atomic_ref<int, ::cuda::thread_scope_device> arrivals(*slice.arrivals);
    return arrivals.fetch_add(1, ::cuda::memory_order_acq_rel) == others;
  };
  if (!__syncthreads_or(Thread() == 0 && last_to_arrive())) return false;
  const int survivors = others * room + min(k, row - others * slice.length);
  ChooseBest(memory, reinterpret_cast<const Four<Rank>*>(slice.ranks), CeilDiv(survivors, 4), k,
             [&](int slot, int index) { best[slot] = index; });
#pragma unroll 2
  for (int slot = Thread(); slot < k; slot += Threads()) best[slot] = slice.indices[best[slot]];
  return true;
}

}  // namespace winnow::cuda
