// Finds a read list's blocks among the hot ones, and fetches the others from host memory. A block
// of threads per run and head. Beside the fetching, searching every slot takes no time.
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/numeric.cuh"
#include "kernels/cuda/overlap.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kLoads = 4;  // In flight, per thread.
constexpr int kMissing = -1;

struct Slots {
  HotBlocks::Tag tags[kMaxHotSlots];
  int by_age[kMaxHotSlots];  // The oldest first.
  int pages[kMaxHotSlots];   // Of the blocks that go to those.
};

__device__ int Find(const Slots& slots, int count, int block) {
  int found = kMissing;
#pragma unroll 8
  for (int slot = 0; slot < count; ++slot) found = slots.tags[slot].block == block ? slot : found;
  return found;
}

__device__ void SortByAge(Slots& slots, int count) {
  for (int slot = Thread(); slot < count; slot += kThreads) {
    const uint32_t own = slots.tags[slot].last_use;
    int older = 0;
#pragma unroll 8
    for (int other = 0; other < count; ++other) {
      older += slots.tags[other].last_use < own + (other < slot);
    }
    slots.by_age[older] = slot;
  }
}

// Fills the `count` oldest slots with the blocks that their tags now name.
__device__ void CopyBlocks(const PagePool& pool, const HotBlocks& hot, int head, const Slots& slots,
                           int count) {
  const Geometry& g = pool.geometry;
  const int words = g.block_bytes() / 16;
  for (int first = Thread(); first < count * words; first += kLoads * kThreads) {
    uint4 loaded[kLoads];
#pragma unroll
    for (int i = 0, at = first; i < kLoads && at < count * words; ++i, at += kThreads) {
      const uint32_t block = slots.tags[slots.by_age[at / words]].block;
      const StoredToken source = pool.InPage(slots.pages[at / words], head, block * g.block_size);
      loaded[i] = *reinterpret_cast<const uint4*>(HotBlocks::Source(g, source, at % words * 16));
    }
#pragma unroll
    for (int i = 0, at = first; i < kLoads && at < count * words; ++i, at += kThreads) {
      reinterpret_cast<uint4*>(hot.block(g, head, slots.by_age[at / words]))[at % words] =
          loaded[i];
    }
  }
}

__global__ void __launch_bounds__(kThreads) FetchKernel(const __grid_constant__ PagedBatch batch) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  __shared__ Slots slots;
  const QueryRun& run = batch.runs[blockIdx.x];
  if (!run.fetched || run.tokens == 0) return PassOnPrevious();
  const Geometry& g = batch.geometry();
  const HotBlocks hot = batch.OperandsOf(run).hot;
  const int head = static_cast<int>(blockIdx.y);
  const int width = run.ListSize(g, 0);
  const ReadLists list = batch.ListOf(run, 0, head);
  int* indices = list.indices;
  FollowPrevious();
  for (int slot = Thread(); slot < hot.slots; slot += kThreads) {
    slots.tags[slot] = hot.Checked(hot.tags(head)[slot]);
  }
  __syncthreads();

  // Hits get their slots, and misses their pages.
  for (int i = Thread(); i < width; i += kThreads) {
    if (!run.scored()) indices[i] = run.View(0).begin / g.block_size + i;
    if (indices[i] < 0) continue;
    const int slot = Find(slots, hot.slots, indices[i]);
    list.pages[i] = slot == kMissing
                        ? batch.pool.PageOf(batch.TablesOf(run), indices[i] * g.block_size)
                        : ~slot;
    if (slot != kMissing) slots.tags[slot].last_use = hot.now;
  }
  __syncthreads();
  SortByAge(slots, hot.slots);
  __syncthreads();

  // The n-th miss takes the n-th oldest slot.
  int misses = 0;
  int fetches = 0;
  for (int i = Thread(); i - Thread() < width; i += kThreads) {
    const bool missed = i < width && indices[i] >= 0 && list.pages[i] >= 0;
    int nth = 0;
    int total = 0;
    Scan(storage).ExclusiveSum(missed, nth, total);
    nth += misses;
    misses += total;
    const bool fetched =
        missed && nth < hot.slots && slots.tags[slots.by_age[nth]].last_use != hot.now;
    if (fetched) {
      slots.tags[slots.by_age[nth]] = {static_cast<uint32_t>(indices[i]), hot.now};
      slots.pages[nth] = list.pages[i];
      list.pages[i] = ~slots.by_age[nth];
    }
    fetches += __syncthreads_count(fetched);
  }

  for (int slot = Thread(); slot < hot.slots; slot += kThreads)
    hot.tags(head)[slot] = slots.tags[slot];
  if (Thread() == 0) hot.misses[head] = misses;
  CopyBlocks(batch.pool, hot, head, slots, fetches);
}

}  // namespace

void FetchBlocks(const PagedBatch& batch, Stream stream) {
  Launch(FetchKernel, {dim3(batch.run_count, batch.geometry().kv_heads), kThreads}, stream, batch);
}

}  // namespace winnow::cuda
