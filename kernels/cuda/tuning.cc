#include "kernels/cuda/tuning.h"

#include <bit>

namespace winnow::cuda {
namespace {

// The attention kernel's static shared memory and the driver's own, rounded up.
constexpr int kReservedSharedBytes = 3 << 10;
constexpr int kMostResidentBlocks = 4;

}  // namespace

AttentionShape ChooseAttentionShape(const Geometry& geometry, int columns,
                                    const DeviceLimits& limits) {
  constexpr int kWarps = AttentionShape::kWarps;
  AttentionShape shape = {.geometry = geometry, .stages = AttentionShape::kMaxStages};
  const bool wide = columns > 8 * kWarps && geometry.dtype != DType::kFloat32;
  shape.column_tiles = wide ? WideColumnTiles(geometry.value_dim) : 1;
  const auto warps_needed = static_cast<unsigned>(CeilDiv(columns, shape.warp_columns()));
  shape.column_warps = std::min(kWarps, static_cast<int>(std::bit_ceil(warps_needed)));
  shape.key_warps = kWarps / shape.column_warps;

  // Wide heads do not fit: give up what matters least first.
  while (shape.shared_bytes() + kReservedSharedBytes > limits.shared_bytes_per_block) {
    if (shape.stages > 2) {
      --shape.stages;
    } else if (shape.key_warps > 1) {
      shape.key_warps /= 2;
    } else if (shape.column_warps > 1) {
      shape.column_warps /= 2;
    } else {
      shape.stages = 1;
      break;
    }
  }
  return shape;
}

AttentionPlanOptions ChoosePlanOptions(const AttentionShape& shape, int group,
                                       const DeviceLimits& limits) {
  const int by_registers = shape.column_tiles > 1 ? 2 : kMostResidentBlocks;
  const int by_shared_memory =
      limits.shared_bytes_per_multiprocessor / (shape.shared_bytes() + kReservedSharedBytes);
  const int resident = limits.multiprocessors * std::clamp(by_shared_memory, 1, by_registers);
  return {.group = group,
          .tile_columns = shape.tile_columns(),
          .target_tasks = resident / shape.geometry.kv_heads,
          .least_slots = 2 * kSlotAlignment};
}

size_t PartialsBytes(const DeviceLimits& limits) {
  // Wider values come with proportionally fewer columns, so 128 by 128 is the largest tile.
  constexpr size_t kTileFloats = size_t{AttentionShape::kMaxTileColumns} * (128 + 4);
  return kTileFloats * sizeof(float) * kMostResidentBlocks * limits.multiprocessors;
}

int QueriesPerScoreRun(int group) { return std::max(1, 32 / std::max(1, group)); }

}  // namespace winnow::cuda
