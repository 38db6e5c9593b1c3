// Streams an attention task's keys and values into shared memory.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/numeric.cuh"

namespace winnow::cuda {

// Eight threads copy each row, so a block covers 16 rows at a time.
inline constexpr int kLanesPerRow = 8;
static_assert(32 * AttentionShape::kWarps == 16 * kLanesPerRow);

// Fills a row of `stride` bytes from one of `bytes`, or with zeros if it is not `present`.
__device__ inline void CopyRow(std::byte* to, int stride, const std::byte* from, int bytes,
                               bool present) {
  for (int i = 16 * (Lane() % kLanesPerRow); i < stride - 16; i += 16 * kLanesPerRow) {
    CopyAsync(to + i, from + i, present && i < bytes);
  }
}

// Each stage's addresses are fetched while the previous stage is being used, so that no copy waits
// for a table. Tokens that no column sees are never read, whatever their slots hold.
class KeyLoader {
 public:
  __device__ KeyLoader(const AttentionShape& shape, const AttentionTask& task, const Query& query,
                       int kv_head)
      : shape_(shape),
        seen_(task.tile.seen_by_any),
        slot_(task.slots.begin + Row()),
        end_(task.slots.end) {
    const Geometry& g = shape.geometry;
    const int64_t row = int64_t{kv_head} * query.list.width;
    indices_ = query.dense() ? nullptr : query.list.indices + row;
    addresses_ = query.dense() ? query.pages : query.list.addresses + row;
    head_offset_ = query.dense() ? g.head_offset(kv_head) : 0;
    run_shift_ = query.dense() || query.list.run_tokens > 1 ? g.block_shift() : 0;
    Locate();
  }

  // Starts the next stage's copies, as one group. `tokens` gets each row's token, or -1.
  __device__ void Load(std::byte* stage, int* tokens) {
    const Geometry& g = shape_.geometry;
#pragma unroll
    for (int part = 0; part < AttentionShape::kWarps; ++part) {
      if (part >= shape_.key_warps || slot_ - Row() >= end_) break;
      const int row = 16 * part + Row();
      const int within = (slot_ + 16 * part) & ((1 << run_shift_) - 1);
      const int token = runs_[part] * (1 << run_shift_) + within;
      const bool present = seen_.contains(token);
      if (Lane() % kLanesPerRow == 0) tokens[row] = present ? token : -1;

      const std::byte* block = blocks_[part] + head_offset_;
      CopyRow(stage + row * shape_.key_stride(), shape_.key_stride(), block + g.key_offset(token),
              g.key_bytes(), present);
      if (g.value_in_key) continue;
      CopyRow(stage + shape_.values_offset() + row * shape_.value_stride(), shape_.value_stride(),
              block + g.value_offset(token), g.value_bytes(), present);
    }
    CommitCopies();
    slot_ += shape_.stage_keys();
    Locate();
  }

 private:
  __device__ static int Row() { return static_cast<int>(threadIdx.x) / kLanesPerRow; }

  __device__ void Locate() {
#pragma unroll
    for (int part = 0; part < AttentionShape::kWarps; ++part) {
      const int slot = slot_ + 16 * part;
      const int entry = slot >> run_shift_;
      runs_[part] = -1;
      if (part >= shape_.key_warps || slot >= end_) continue;
      runs_[part] = indices_ == nullptr ? entry : indices_[entry];
      blocks_[part] = addresses_[entry];
    }
  }

  const AttentionShape& shape_;
  Range seen_;
  int slot_;  // This thread's first in the next stage.
  int end_;
  const int* indices_;
  const Address* addresses_;
  int head_offset_;
  int run_shift_;
  int runs_[AttentionShape::kWarps];
  const std::byte* blocks_[AttentionShape::kWarps] = {};
};

}  // namespace winnow::cuda
