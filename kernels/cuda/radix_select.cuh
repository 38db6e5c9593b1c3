// Exact top-k by one thread block, without sorting.
#pragma once

#include <cub/block/block_scan.cuh>

#include "kernels/cuda/numeric.cuh"
#include "kernels/rank.h"

namespace winnow::cuda {

inline constexpr int kSelectThreads = 1024;

// Calls `emit(slot, index)` for each of the k best of `count` scores, with slots from 0 to k - 1 in
// order of index. Ties go to the lower index. All kSelectThreads threads must call this, and see
// what each other emitted once it returns.
template <typename T, typename Emit>
__device__ void ChooseBest(const T* scores, int count, int k, const Emit& emit) {
  constexpr int kDigitBits = 11;
  constexpr int kBins = 1 << kDigitBits;
  constexpr int kBinsPerThread = kBins / kSelectThreads;
  constexpr int kItems = 8;
  using Rank = decltype(RankOf(Wide<T>{}));
  using Scan = cub::BlockScan<int, kSelectThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  struct Boundary {
    int digit;
    int wanted;  // Of the scores in its bin.
    bool all;
  };
  __shared__ typename Scan::TempStorage scan;
  __shared__ int bins[kBins];
  __shared__ Boundary boundary;
  if (k == 0) return;
  const int thread = static_cast<int>(threadIdx.x);
  const auto rank_at = [&](int64_t i) { return RankOf(static_cast<Wide<T>>(scores[i])); };

  // Find the leading digits of the k-th best rank, until they are all known or all ranks that share
  // them are wanted. `prefix` is what such a rank becomes when shifted right by `shift`.
  Rank prefix = 0;
  int shift = 8 * sizeof(Rank);
  int wanted = k;
  for (bool done = false; !done;) {
    const int bits = min(kDigitBits, shift);
    shift -= bits;
    for (int bin = thread; bin < kBins; bin += kSelectThreads) bins[bin] = 0;
    __syncthreads();
#pragma unroll 8
    for (int64_t i = thread; i < count; i += kSelectThreads) {
      const Rank digits = rank_at(i) >> shift;
      if (digits >> bits == prefix) atomicAdd(&bins[digits & ((1 << bits) - 1)], 1);
    }
    __syncthreads();

    // Count down from the highest bin to the one in which `wanted` is reached.
    const int top = kBins - 1 - thread * kBinsPerThread;
    int above = 0;
    for (int i = 0; i < kBinsPerThread; ++i) above += bins[top - i];
    Scan(scan).ExclusiveSum(above, above);
    for (int i = 0; i < kBinsPerThread; above += bins[top - i++]) {
      const int through = above + bins[top - i];
      if (above < wanted && wanted <= through)
        boundary = {top - i, wanted - above, wanted == through};
    }
    __syncthreads();
    prefix = prefix << bits | boundary.digit;
    wanted = boundary.wanted;
    done = boundary.all || shift == 0;
  }

  // Emit all ranks above the prefix, and the first `wanted` that match it. One scan counts both.
  constexpr int kTie = 1 << 16;
  static_assert(kItems * kSelectThreads < kTie / 2);
  int better = 0;
  int ties = 0;
  for (int64_t base = 0; base < count; base += int64_t{kItems} * kSelectThreads) {
    const int64_t first = base + int64_t{thread} * kItems;
    int kinds[kItems];
    int before = 0;
    for (int i = 0; i < kItems; ++i) {
      kinds[i] = 0;
      if (first + i < count) {
        const Rank digits = rank_at(first + i) >> shift;
        kinds[i] = digits == prefix ? kTie : digits > prefix;
      }
      before += kinds[i];
    }
    int total = 0;
    Scan(scan).ExclusiveSum(before, before, total);
    for (int i = 0; i < kItems; before += kinds[i++]) {
      const int ties_before = ties + before / kTie;
      if (kinds[i] == 1 || (kinds[i] == kTie && ties_before < wanted)) {
        emit(better + before % kTie + min(ties_before, wanted), static_cast<int>(first + i));
      }
    }
    better += total % kTie;
    ties += total / kTie;
    __syncthreads();
  }
}

}  // namespace winnow::cuda
