// Finds a read list's entries among the hot ones, and fetches the others from host memory. A block
// of threads per run, head and set, and a thread per slot.
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/numeric.cuh"
#include "kernels/cuda/primitives/overlap.cuh"

namespace winnow::cuda {
namespace {

constexpr int kSlots = HotTokens::kMostSetSlots;
constexpr int kLoads = 8;  // In flight, per thread.
constexpr int kMissing = -1;

struct Set {
  HotTokens::Tag tags[kSlots];
  int by_age[kSlots];  // The oldest first.
  int pages[kSlots];   // Of the entries that go to those.
};

__device__ int FindSlot(const Set& set, int slots, int entry) {
  int found = kMissing;
#pragma unroll 8
  for (int slot = 0; slot < slots; ++slot) found = set.tags[slot].entry == entry ? slot : found;
  return found;
}

__device__ void SortByAge(Set& set, int slots) {
  if (Thread() >= slots) return;
  const uint32_t own = set.tags[Thread()].last_use;
  int older = 0;
#pragma unroll 8
  for (int other = 0; other < slots; ++other) {
    older += set.tags[other].last_use < own + (other < Thread());
  }
  set.by_age[older] = Thread();
}

// Fills the `count` oldest slots with the entries that their tags now name.
__device__ void CopyEntries(const PagePool& pool, const HotTokens& hot, int head, const Set& set,
                            int first_slot, int count) {
  const Geometry& g = pool.geometry;
  const KvArrays slots = hot.OfHead(g, head);
  // These two count the tokens of those entries.
  const auto source = [&](int token) {
    const int nth = token >> hot.shift;
    const auto first = static_cast<int>(set.tags[set.by_age[nth]].entry << hot.shift);
    return pool.InPage(set.pages[nth], head, first + token - (nth << hot.shift));
  };
  const auto target = [&](int token) {
    const int nth = token >> hot.shift;
    return slots.at(g, first_slot + set.by_age[nth], 0, token - (nth << hot.shift));
  };

  const int tokens = count << hot.shift;
  const int chunks = StoredToken::Chunks(g);
  for (int first = Thread(); first < tokens * chunks; first += kLoads * kSlots) {
    uint4 loaded[kLoads];
#pragma unroll
    for (int i = 0, at = first; i < kLoads && at < tokens * chunks; ++i, at += kSlots) {
      loaded[i] = *reinterpret_cast<const uint4*>(source(at / chunks).chunk(g, at % chunks));
    }
#pragma unroll
    for (int i = 0, at = first; i < kLoads && at < tokens * chunks; ++i, at += kSlots) {
      *reinterpret_cast<uint4*>(target(at / chunks).chunk(g, at % chunks)) = loaded[i];
    }
  }
  for (int token = Thread(); g.fp8 && token < tokens; token += kSlots) {
    source(token).CopyScalesTo(target(token));
  }
}

__global__ void __launch_bounds__(kSlots) FetchKernel(const __grid_constant__ PagedBatch batch) {
  using Scan = cub::BlockScan<int, kSlots, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  __shared__ Set set;
  const QueryRun& run = batch.runs[blockIdx.x];
  if (!run.fetched || run.tokens == 0) return PassOnPrevious();
  const HotTokens hot = batch.OperandsOf(run).hot;
  const auto head = static_cast<int>(blockIdx.y);
  const auto number = static_cast<int>(blockIdx.z);
  if (number >= hot.sets()) return PassOnPrevious();
  const int slots = hot.set_slots();
  const int first_slot = number * slots;
  const int width = run.ListSize(batch.geometry(), 0);
  const ReadLists list = batch.ListOf(run, 0, head);
  // -1 for what is not this set's.
  const auto entry_at = [&](int i) {
    if (i >= width) return -1;
    const int entry = run.scored() ? list.indices[i] : (run.View(0).begin >> hot.shift) + i;
    return entry >= 0 && hot.SetOf(entry) == number ? entry : -1;
  };
  FollowPrevious();
  if (Thread() < slots) set.tags[Thread()] = hot.Checked(hot.tags(head, number)[Thread()]);
  __syncthreads();

  // Hits get their slots, and misses their pages.
  for (int i = Thread(); i < width; i += kSlots) {
    const int entry = entry_at(i);
    if (entry < 0) continue;
    if (!run.scored()) list.indices[i] = entry;
    const int slot = FindSlot(set, slots, entry);
    list.pages[i] = slot == kMissing ? batch.pool.PageOf(batch.TablesOf(run), entry << hot.shift)
                                     : ~(first_slot + slot);
    if (slot != kMissing) set.tags[slot].last_use = hot.now;
  }
  __syncthreads();
  SortByAge(set, slots);
  __syncthreads();

  // The n-th miss takes the n-th oldest slot.
  int misses = 0;
  int fetches = 0;
  for (int i = Thread(); i - Thread() < width; i += kSlots) {
    const int entry = entry_at(i);
    const bool missed = entry >= 0 && list.pages[i] >= 0;
    int nth = 0;
    int total = 0;
    Scan(storage).ExclusiveSum(missed, nth, total);
    nth += misses;
    misses += total;
    const bool fetched = missed && nth < slots && set.tags[set.by_age[nth]].last_use != hot.now;
    if (fetched) {
      set.tags[set.by_age[nth]] = {static_cast<uint32_t>(entry), hot.now};
      set.pages[nth] = list.pages[i];
      list.pages[i] = ~(first_slot + set.by_age[nth]);
    }
    fetches += __syncthreads_count(fetched);
  }

  if (Thread() < slots) hot.tags(head, number)[Thread()] = set.tags[Thread()];
  if (Thread() == 0) hot.misses[head * hot.sets() + number] = misses << hot.shift;
  CopyEntries(batch.pool, hot, head, set, first_slot, fetches);
}

}  // namespace

void FetchHot(const PagedBatch& batch, int sets, Stream stream) {
  Launch(FetchKernel, {dim3(batch.run_count, batch.geometry().kv_heads, sets), kSlots}, stream,
         batch);
}

}  // namespace winnow::cuda
