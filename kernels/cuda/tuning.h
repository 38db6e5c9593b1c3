// How the kernels' work is shaped for a device. Nothing here changes a result beyond rounding.
#pragma once

#include <algorithm>

#include "kernels/attention_plan.h"
#include "kernels/geometry.h"

namespace winnow::cuda {

struct DeviceLimits {
  int multiprocessors;
  int shared_bytes_per_block;
  int shared_bytes_per_multiprocessor;
};

// An attention block's four warps form a grid: each takes 16 keys of every stage, and 8 columns per
// column tile. Decoding spreads the warps over keys, prefill over columns.
struct AttentionShape {
  static constexpr int kWarps = 4;
  static constexpr int kMaxStages = 3;
  static constexpr int kMaxStageKeys = 16 * kWarps;
  static constexpr int kMaxTileColumns = 128;
  static_assert(kSlotAlignment % kMaxStageKeys == 0);

  Geometry geometry;
  int column_tiles;
  int column_warps;
  int key_warps;
  int stages;

  constexpr int warp_columns() const { return 8 * column_tiles; }
  constexpr int tile_columns() const { return column_warps * warp_columns(); }
  constexpr int stage_keys() const { return 16 * key_warps; }

  // Rows in shared memory are zero-filled to a whole mma step of 32 bytes, and are then an odd
  // number of 16-byte chunks apart, which keeps ldmatrix free of bank conflicts.
  constexpr int key_stride() const { return RoundUp(geometry.key_bytes(), 32) + 16; }
  constexpr int value_stride() const {
    return geometry.value_in_key ? key_stride() : RoundUp(geometry.value_bytes(), 32) + 16;
  }
  constexpr int values_offset() const {
    return geometry.value_in_key ? 0 : stage_keys() * key_stride();
  }
  constexpr int stage_bytes() const { return values_offset() + stage_keys() * value_stride(); }
  constexpr int query_bytes() const { return tile_columns() * key_stride(); }

  // A partial result is a weighted mean of values, then the log of its mass, then padding.
  constexpr int partial_floats() const { return geometry.value_dim + 4; }

  // The warps' partial results overwrite the queries and the stages at the end.
  constexpr int shared_bytes() const {
    return std::max(query_bytes() + stages * stage_bytes(),
                    key_warps * tile_columns() * partial_floats() * 4);
  }
};

// The column tiles that fit in a warp's registers beside each other, at this width of values.
constexpr int WideColumnTiles(int value_dim) {
  if (value_dim <= 128) return 4;
  return value_dim <= 256 ? 2 : 1;
}

// For runs of queries with up to this many columns.
AttentionShape ChooseAttentionShape(const Geometry& geometry, int columns,
                                    const DeviceLimits& limits);
AttentionPlanOptions ChoosePlanOptions(const AttentionShape& shape, int group,
                                       const DeviceLimits& limits);

// Enough for the partial results of any plan made with those options.
size_t PartialsBytes(const DeviceLimits& limits);

// How many neighbouring queries to score per pass over the representations.
int QueriesPerScoreRun(int group);

}  // namespace winnow::cuda
