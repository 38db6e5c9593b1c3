// Finds a read list's blocks among the hot ones, and fetches the others from host memory. A block
// of threads per query and head. Beside the fetching, searching every slot takes no time.
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/numeric.cuh"
#include "kernels/cuda/overlap.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kLoads = 4;  // In flight, per thread.
constexpr int kMissing = -1;

struct Slots {
  HotBlocks::Tag tags[kMaxHotSlots];
  int by_age[kMaxHotSlots];       // The oldest first.
  Address sources[kMaxHotSlots];  // Of the blocks that go to those.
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

__device__ void CopyBlocks(const Geometry& g, const HotBlocks& hot, const Slots& slots, int count) {
  const int words = g.block_bytes() / 16;
  for (int first = Thread(); first < count * words; first += kLoads * kThreads) {
    uint4 loaded[kLoads];
#pragma unroll
    for (int i = 0, at = first; i < kLoads; ++i, at += kThreads) {
      if (at < count * words)
        loaded[i] = reinterpret_cast<uint4*>(slots.sources[at / words])[at % words];
    }
#pragma unroll
    for (int i = 0, at = first; i < kLoads && at < count * words; ++i, at += kThreads) {
      reinterpret_cast<uint4*>(hot.block(g, blockIdx.x, slots.by_age[at / words]))[at % words] =
          loaded[i];
    }
  }
}

__global__ void __launch_bounds__(kThreads) FetchKernel(const __grid_constant__ Queries queries) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  __shared__ Slots slots;
  const Query& query = queries.data[blockIdx.y];
  FollowPrevious();
  if (!query.tiered()) return;
  const Geometry& g = queries.geometry;
  const HotBlocks hot = query.hot;
  const int head = static_cast<int>(blockIdx.x);
  const int width = query.list.width;
  int* indices = query.list.indices_of(head);
  Address* addresses = query.list.addresses_of(head);
  for (int slot = Thread(); slot < hot.slots; slot += kThreads) {
    slots.tags[slot] = hot.Checked(hot.tags(head)[slot]);
  }
  __syncthreads();

  // Hits get their addresses. Misses have none for now.
  for (int i = Thread(); i < width; i += kThreads) {
    if (!query.scored()) indices[i] = query.view.begin / g.block_size + i;
    if (indices[i] < 0) continue;
    const int slot = Find(slots, hot.slots, indices[i]);
    addresses[i] = slot == kMissing ? nullptr : hot.block(g, head, slot);
    if (slot != kMissing) slots.tags[slot].last_use = hot.now;
  }
  __syncthreads();
  SortByAge(slots, hot.slots);
  __syncthreads();

  // The n-th miss takes the n-th oldest slot.
  int misses = 0;
  int fetches = 0;
  for (int i = Thread(); i - Thread() < width; i += kThreads) {
    const bool missed = i < width && indices[i] >= 0 && addresses[i] == nullptr;
    int nth = 0;
    int total = 0;
    Scan(storage).ExclusiveSum(missed, nth, total);
    nth += misses;
    misses += total;
    const bool fetched =
        missed && nth < hot.slots && slots.tags[slots.by_age[nth]].last_use != hot.now;
    if (missed) addresses[i] = query.pages[indices[i]] + g.head_offset(head);
    if (fetched) {
      slots.tags[slots.by_age[nth]] = {static_cast<uint32_t>(indices[i]), hot.now};
      slots.sources[nth] = addresses[i];
      addresses[i] = hot.block(g, head, slots.by_age[nth]);
    }
    fetches += __syncthreads_count(fetched);
  }

  for (int slot = Thread(); slot < hot.slots; slot += kThreads)
    hot.tags(head)[slot] = slots.tags[slot];
  if (Thread() == 0) hot.misses[head] = misses;
  CopyBlocks(g, hot, slots, fetches);
}

}  // namespace

void FetchBlocks(const Queries& queries, Stream stream) {
  Launch(FetchKernel, {dim3(queries.geometry.kv_heads, queries.count), kThreads}, stream, queries);
}

}  // namespace winnow::cuda
