// Streams an attention task's keys and values into shared memory.
#pragma once

#include "kernels/cuda/attention/block_task.cuh"
#include "kernels/cuda/primitives/octet.cuh"
#include "kernels/cuda/primitives/panels.cuh"

namespace winnow::cuda {

// What goes with a stage's keys and values.
template <int kRows>
struct Labels {
  int tokens[kRows];       // -1 for a row that no column sees, which holds zeros.
  float scales[kRows][2];  // With FP8.
  float weights[kRows];    // If the task has any.
};

// A warp's rows of every stage: kWarpRows consecutive slots. A lane looks up one row, and copies an
// eighth of several.
//
// A stage's addresses are fetched while the previous stage is in use, so that no copy waits for a
// table. Tokens that no column sees are never read, whatever their slots hold.
template <typename T, int kRows, int kWarpRows>
class KeyLoader {
 public:
  // The warp's slots begin at `slot`, and again every `stride`.
  __device__ KeyLoader(const PagePool& pool, const AttentionShape& shape, const BlockTask& task,
                       int slot, int stride)
      : pool_(pool),
        shape_(shape),
        task_(task),
        slot_(slot + Lane() % kWarpRows),
        stride_(stride) {}

  // Looks up the next stage's rows, some time before each Load().
  __device__ void Locate() {
    const bool listed = task_.list.indices != nullptr;
    const bool wanted = slot_ < task_.slots.end;
    const int entry = slot_ >> task_.shift;
    index_ = wanted ? entry : -1;
    LoadIf(wanted, task_.pages + (listed ? entry : pool_.TableIndex(slot_)), page_);
    LoadIf(wanted && listed, task_.list.indices + entry, index_);
  }

  // Starts the next stage's copies, as one group.
  __device__ void Load(Panels<kRows> stage, Labels<kRows>& labels) {
    const Geometry& g = shape_.geometry;
    const int row = FirstRow() + Lane() % kWarpRows;
    if (slot_ - row >= task_.slots.end) return CommitCopies();
    const int in_entry = slot_ & ((1 << task_.shift) - 1);
    const int position = index_ * (1 << task_.shift) + in_entry;
    const bool seen = task_.seen_by_any.contains(position);
    const bool hot = page_ < 0;
    const StoredToken token =
        (hot ? task_.in_hot_slots : task_.in_pool)
            .at(g, hot ? ~page_ : page_, 0, hot ? in_entry : pool_.RowOf(position));
    if (task_.weights != nullptr && Lane() < kWarpRows) {
      CopyWordAsync(&labels.weights[row], task_.weights + slot_, seen);
    }
    slot_ += stride_;

    if (Lane() < kWarpRows) labels.tokens[row] = seen ? position : -1;
    Copy(stage, shape_.key_panels(), g.head_dim, seen ? token.key.data : nullptr);
    if (!g.value_in_key) {
      Copy(stage.from(shape_.key_panels()), shape_.value_panels(), g.value_dim,
           seen ? token.value.data : nullptr);
    }
    if (const int which = Lane() / kWarpRows; g.fp8 && which < g.token_rows()) {
      CopyWordAsync(&labels.scales[row][which], token.key.scale + which, seen);
    }
    CommitCopies();
  }

  // Once this thread's copies have arrived, makes the warp's rows ready for the warp to use.
  __device__ void Finish(Panels<kRows> stage, const Labels<kRows>& labels) const {
    __syncwarp();
    if (!shape_.geometry.fp8) return;
    for (int which = 0; which < shape_.geometry.token_rows(); ++which) {
      const Panels<kRows> rows = stage.from(which * shape_.key_panels());
      const int chunks = kPanelChunks * (which == 0 ? shape_.key_panels() : shape_.value_panels());
      for (int chunk = Lane() % 8 * kSpread; chunk < chunks; chunk += 8 * kSpread) {
        uint4 codes[kLaneRows];
        float scales[kLaneRows];
        for (int i = 0; i < kLaneRows; ++i) {
          codes[i] = *reinterpret_cast<const uint4*>(rows.at(Row(i), chunk + Swap()));
          scales[i] = labels.scales[Row(i)][which];
        }
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) Widen(codes[i], scales[i], rows, Row(i), chunk);
      }
    }
    __syncwarp();
  }

 private:
  static constexpr int kLaneRows = kWarpRows / 4;
  // A chunk of FP8 codes lands in one of the chunks that it is going to fill. Where those are two,
  // half of a row's lanes take them the other way round, which keeps the banks apart.
  static constexpr int kSpread = sizeof(T);
  __device__ static int Swap() { return kSpread == 2 ? Lane() / 4 % 2 : 0; }

  __device__ static int FirstRow() { return Warp() * kWarpRows % kRows; }
  __device__ static int Row(int i) { return FirstRow() + 4 * i + Lane() / 8; }

  // `own` is the row that this lane looked up, or null.
  __device__ void Copy(Panels<kRows> to, int panels, int dim, const std::byte* own) const {
    const int spread = shape_.geometry.fp8 ? kSpread : 1;
    const int chunk = Lane() % 8;
    const std::byte* sources[kLaneRows];
    std::byte* targets[kLaneRows];
    int bytes[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const std::byte* row = FromLane(own, 4 * i + Lane() / 8);
      sources[i] = row + 16 * chunk;
      targets[i] = to.at(Row(i), chunk * spread + (spread > 1 ? Swap() : 0));
      bytes[i] = row == nullptr ? 0 : shape_.geometry.stored_bytes(dim) - 16 * chunk;
    }
#pragma unroll 1
    for (int n = 0; n * spread + chunk * spread / kPanelChunks < panels; ++n) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        CopyAsync(targets[i] + n * spread * Panels<kRows>::kBytes, sources[i] + n * kPanelBytes,
                  n * kPanelBytes < bytes[i]);
      }
    }
  }

  __device__ static void Widen(uint4 codes, float scale, Panels<kRows> rows, int row, int chunk) {
    if (Swap() != 0) codes = {codes.z, codes.w, codes.x, codes.y};
    uint32_t words[4 * kSpread];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 pair = DecodePair(Word(codes, i / 2) >> i % 2 * 16);
      if constexpr (std::is_same_v<T, float>) {
        words[2 * i] = __float_as_uint(scale * pair.x);
        words[2 * i + 1] = __float_as_uint(scale * pair.y);
      } else {
        words[i] = Pack<T>(scale * pair.x, scale * pair.y);
      }
    }
#pragma unroll
    for (int i = 0; i < kSpread; ++i) {
      *reinterpret_cast<uint4*>(rows.at(row, chunk + (i ^ Swap()))) = {
          words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
    }
  }

  const PagePool& pool_;
  const AttentionShape& shape_;
  const BlockTask& task_;
  int slot_;  // This lane's in the next stage.
  int stride_;
  // The entry that holds that slot.
  int index_ = -1;
  int page_ = 0;
};

}  // namespace winnow::cuda
