// Streams a prefill task's keys and values into shared memory with Hopper's copy engine. One
// warpgroup does so, and the others take what it has brought.
#pragma once

#include <cuda.h>

#include "kernels/cuda/attention/block_task.cuh"
#include "kernels/cuda/primitives/async_barrier.cuh"
#include "kernels/cuda/primitives/warpgroup_mma.cuh"

namespace winnow::cuda {

// The pool, as the copy engine knows it. A box is 64 channels of 64 tokens.
struct PoolMaps {
  CUtensorMap keys;
  CUtensorMap values;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

inline constexpr int kStreamBarrier = 1;

// A task's keys come in *steps* of 128. An *edge* is a step that not every column sees whole.
struct Steps {
  Range slots;
  Range seen_by_all;  // As slots.

  __device__ explicit Steps(const AttentionTask& task)
      : slots(task.slots),
        seen_by_all{task.seen_by_all.begin, task.seen_by_all.end - task.skipped} {}

  __device__ int count() const { return CeilDiv(slots.size(), PrefillShape::kKeys); }
  __device__ int first_key(int step) const { return slots.begin + step * PrefillShape::kKeys; }
  __device__ bool is_edge(int step) const {
    return first_key(step) < seen_by_all.begin ||
           first_key(step + 1) > min(seen_by_all.end, slots.end);
  }
};

// The stages of the keys, or of the values. It lives in shared memory.
template <int kPanels>
class Ring {
 public:
  static constexpr int kStages = PrefillShape::kRingBytes / (kPanels * Tile128::kBytes);

  // By one thread, before a barrier.
  __device__ void Open(int reading_warps) {
    for (uint64_t& barrier : filled_) InitBarrier(barrier, 1);
    for (uint64_t& barrier : emptied_) InitBarrier(barrier, reading_warps);
  }

  __device__ static Tile128 Stage(std::byte* memory, unsigned step) {
    return {memory + step % kStages * kPanels * Tile128::kBytes};
  }
  __device__ uint64_t& filled(unsigned step) { return filled_[step % kStages]; }

  __device__ void AwaitRoom(unsigned step) {
    if (step >= kStages) AwaitBarrier(emptied_[step % kStages], step / kStages - 1);
  }
  __device__ void Await(unsigned step) { AwaitBarrier(filled(step), step / kStages); }
  // By each warp that reads.
  __device__ void Release(unsigned step) {
    if (Lane() == 0) Arrive(emptied_[step % kStages]);
  }

 private:
  uint64_t filled_[kStages];
  uint64_t emptied_[kStages];
};

template <int kPanels>
struct PrefillStages {
  Ring<kPanels> keys;
  Ring<kPanels> values;
  uint64_t edge_landed;
  // For a stage that is an edge: which of its values held a number that is not finite.
  // Only the threads that arrive at the stage's barriers touch these.
  uint4 poisoned[Ring<kPanels>::kStages];
  alignas(16) uint32_t found[PrefillShape::kKeys / 32];  // The same, while it is being found.
};

// A value that only some columns see must not reach the others even as 0 * NaN. So the values of an
// edge are looked through first, a row by each thread, and those that are not finite become zeros.
template <typename T, int kPanels>
__device__ void SetAsideNonFinite(Tile128 values, uint32_t* poisoned) {
  constexpr uint32_t kExponents = std::is_same_v<T, __half> ? 0x7C007C00 : 0x7F807F80;
  const int row = Thread() % PrefillShape::kKeys;
  uint32_t found = 0;
#pragma unroll 2
  for (int chunk = 0; chunk < kPanels * kPanelChunks; ++chunk) {
    const uint4 words = *reinterpret_cast<const uint4*>(values.at(row, chunk));
    for (int i = 0; i < 4; ++i) found |= __vcmpeq2(Word(words, i) & kExponents, kExponents);
  }
#pragma unroll 1
  for (int chunk = 0; chunk < kPanels * kPanelChunks && found != 0; ++chunk) {
    *reinterpret_cast<uint4*>(values.at(row, chunk)) = {};
  }
  const uint32_t rows = __ballot_sync(kWholeWarp, found != 0);
  if (Lane() == 0) poisoned[row / 32] = rows;
  PublishShared();
}

// By the first warpgroup.
template <typename T, int kPanels>
__device__ void StreamKeys(const PagePool& pool, const PoolMaps& maps, const BlockTask& task,
                           PrefillStages<kPanels>& stages, std::byte* key_memory,
                           std::byte* value_memory) {
  const Steps steps(task);
  // Each of the first lanes copies one box. A half that is past the end repeats the other.
  const bool copies = Thread() < 2 * kPanels;
  const int half = Thread() % 2;
  const int panel = Thread() / 2;
  const int* list = task.list.indices;
  int group = 0;
  int page = 0;
  const auto look_up = [&](int step) {
    const int own = steps.first_key(step) + half * kGroupTokens;
    const int entry = own / kGroupTokens - (own < steps.slots.end ? 0 : 1);
    const bool wanted = copies && step < steps.count();
    group = entry;
    LoadIf(wanted && list != nullptr, list + entry, group);
    LoadIf(wanted, task.pages + (list != nullptr ? entry : pool.TableIndex(entry * kGroupTokens)),
           page);
  };
  look_up(0);
#pragma unroll 1
  for (int step = 0, edges = 0; step < steps.count(); ++step) {
    const int4 place = {64 * panel, pool.RowOf(group * kGroupTokens), task.kv_head, page};
    look_up(step + 1);
    const auto copy = [&](const CUtensorMap& map, std::byte* memory, uint64_t& barrier) {
      if (Thread() == 0) ArriveAndExpect(barrier, kPanels * Tile128::kBytes);
      const Tile128 to = Ring<kPanels>::Stage(memory, step).from(panel);
      if (copies) CopyBox(to.at(half * kSlotAlignment, 0), &map, place, barrier);
    };
    const bool edge = steps.is_edge(step);
    if (Warp() == 0) {
      stages.keys.AwaitRoom(step);
      copy(maps.keys, key_memory, stages.keys.filled(step));
      stages.values.AwaitRoom(step);
      copy(maps.values, value_memory, edge ? stages.edge_landed : stages.values.filled(step));
    }
    if (!edge) continue;
    // The other warps sleep at a barrier until there is work for them.
    SyncThreads(kStreamBarrier, 128);
    AwaitBarrier(stages.edge_landed, edges++);
    SetAsideNonFinite<T, kPanels>(Ring<kPanels>::Stage(value_memory, step), stages.found);
    SyncThreads(kStreamBarrier, 128);
    if (Thread() == 0) {
      stages.poisoned[step % Ring<kPanels>::kStages] =
          *reinterpret_cast<const uint4*>(stages.found);
      Arrive(stages.values.filled(step));
    }
  }
}

#endif

}  // namespace winnow::cuda
