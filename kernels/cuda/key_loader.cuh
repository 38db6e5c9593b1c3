// Streams an attention task's keys and values into shared memory.
#pragma once

#include "kernels/cuda/octet.cuh"
#include "kernels/cuda/panels.cuh"

namespace winnow::cuda {

// What goes with a stage's keys and values.
template <int kRows>
struct Labels {
  int tokens[kRows];       // -1 for a row that no column sees, which holds zeros.
  float scales[kRows][2];  // With FP8.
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
  __device__ KeyLoader(const AttentionShape& shape, const AttentionTask& task, const Query& query,
                       int kv_head, int slot, int stride)
      : shape_(shape),
        seen_(task.tile.seen_by_any),
        slot_(slot + Lane() % kWarpRows),
        end_(task.slots.end),
        stride_(stride) {
    const Geometry& g = shape.geometry;
    indices_ = query.dense() ? nullptr : query.list.indices_of(kv_head);
    addresses_ = query.dense() ? query.pages : query.list.addresses_of(kv_head);
    head_offset_ = query.dense() ? g.head_offset(kv_head) : 0;
    run_shift_ = query.dense() || query.list.run_tokens > 1 ? g.block_shift() : 0;
  }

  // Looks up the next stage's rows.
  __device__ void Locate() {
    run_ = -1;
    if (slot_ >= end_) return;
    run_ = slot_ >> run_shift_;
    block_ = addresses_[run_];
    if (indices_ != nullptr) run_ = indices_[run_];
  }

  // Starts the next stage's copies, as one group.
  __device__ void Load(Panels<kRows> stage, Labels<kRows>& labels) {
    const Geometry& g = shape_.geometry;
    const int row = FirstRow() + Lane() % kWarpRows;
    if (slot_ - row >= end_) return CommitCopies();
    const int token = run_ * (1 << run_shift_) + (slot_ & ((1 << run_shift_) - 1));
    const bool seen = seen_.contains(token);
    Address block = block_ + head_offset_;
    slot_ += stride_;
    Locate();

    if (Lane() < kWarpRows) labels.tokens[row] = seen ? token : -1;
    Copy(stage, shape_.key_panels(), g.head_dim, seen ? block + g.key_offset(token) : nullptr);
    if (!g.value_in_key) {
      Copy(stage.from(shape_.key_panels()), shape_.value_panels(), g.value_dim,
           seen ? block + g.value_offset(token) : nullptr);
    }
    if (const int which = Lane() / kWarpRows; g.fp8 && which < g.token_rows()) {
      CopyWordAsync(&labels.scales[row][which], g.scale(block, token, which), seen);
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
      const auto* row = __builtin_bit_cast(
          const std::byte*,
          __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(own), 4 * i + Lane() / 8));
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

  const AttentionShape& shape_;
  Range seen_;
  int slot_;  // This lane's in the next stage.
  int end_;
  int stride_;
  const int* indices_;
  const Address* addresses_;
  int head_offset_;
  int run_shift_;
  int run_ = -1;
  Address block_ = nullptr;
};

}  // namespace winnow::cuda
