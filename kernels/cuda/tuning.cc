#include "kernels/cuda/tuning.h"

#include <bit>

namespace winnow::cuda {
namespace {

using Shape = AttentionShape;

// An attention kernel's static shared memory and the driver's own, rounded up.
constexpr int kReservedSharedBytes = 5 << 10;
constexpr int kMostResidentBlocks = 4;

bool Fits(const Shape& shape, const DeviceLimits& limits) {
  return shape.shared_bytes() + kReservedSharedBytes <= limits.shared_bytes_per_block;
}

int ResidentBlocks(const Shape& shape, const DeviceLimits& limits) {
  const int by_registers = !shape.wide()                     ? kMostResidentBlocks
                           : shape.geometry.value_dim <= 128 ? 2
                                                             : 1;
  const int by_shared_memory =
      limits.shared_bytes_per_multiprocessor / (shape.shared_bytes() + kReservedSharedBytes);
  return limits.multiprocessors * std::clamp(by_shared_memory, 1, by_registers);
}

// A multiprocessor has registers for one drawing block of the most warps.
int DrawingWarps(int64_t blocks, int warp_bytes, const DeviceLimits& limits) {
  const int64_t by_registers = DrawShape::kMaxWarps / CeilDiv(blocks, limits.multiprocessors);
  const int by_memory = (limits.shared_bytes_per_block - DrawShape::kFixedBytes) / warp_bytes;
  const auto warps =
      std::bit_floor(static_cast<unsigned>(std::min<int64_t>(by_registers, by_memory)));
  return std::max(static_cast<int>(warps), DrawShape::kMinWarps);
}

}  // namespace

Shape ChooseAttentionShape(const Geometry& geometry, int columns, const DeviceLimits& limits) {
  if (columns > Shape::kNarrowColumns && geometry.dtype != DType::kFloat32) {
    const bool both = columns > Shape::kWideColumns && geometry.value_dim <= Shape::kWideChannels;
    const Shape wide = {geometry, Shape::kWideColumns * (both ? 2 : 1), Shape::kWideWarps, 2};
    if (Fits(wide, limits)) return wide;
  }

  // With long rows, give up what matters least first.
  Shape shape = {geometry, Shape::kNarrowColumns, Shape::kNarrowWarps, Shape::kMaxStages};
  if (!Fits(shape, limits)) --shape.stages;
  while (!Fits(shape, limits) && shape.warps > 1) shape.warps /= 2;
  if (!Fits(shape, limits)) --shape.stages;
  return shape;
}

Shape ForExactTasks(Shape shape) {
  if (shape.geometry.token_bytes() >= 512) shape.stages = std::min(shape.stages, 2);
  return shape;
}

Tiling ChooseTiling(const Geometry& geometry, int heads_per_kv, int most_tokens,
                    const DeviceLimits& limits) {
  const Shape narrow = ChooseAttentionShape(geometry, Shape::kNarrowColumns, limits);
  const int most_columns = std::min(most_tokens, 2 * Shape::kWideColumns) * heads_per_kv;
  const Shape widest = ChooseAttentionShape(geometry, most_columns, limits);
  const auto kernel = [&](const Shape& shape) {
    return Tiling::Kernel{shape.tile_columns, ResidentBlocks(shape, limits) / geometry.kv_heads};
  };
  return {.heads_per_kv = heads_per_kv,
          .kernels = {kernel(narrow), kernel(widest)},
          .narrow_columns = widest.wide() ? Shape::kNarrowColumns : std::numeric_limits<int>::max(),
          .least_slots = 2 * kSlotAlignment,
          .bundle_tokens = CeilDiv(ScoreShape::kEnoughQuartets, CeilDiv(heads_per_kv, 4)),
          .fuses = geometry.dtype != DType::kFloat32 && heads_per_kv <= StepShape::kMostHeads &&
                   std::max(geometry.head_dim, geometry.value_dim) <= StepShape::kMostChannels};
}

size_t MostPartialsBytes(const DeviceLimits& limits) {
  // Per multiprocessor. Of wide blocks, the most is two of 128 columns by 128 channels.
  constexpr int kNarrowFloats = kMostResidentBlocks * Shape::kNarrowColumns *
                                PagedBatch::PartialFloats({.value_dim = kMaxValueDim});
  constexpr int kWideFloats = 2 * 128 * PagedBatch::PartialFloats({.value_dim = 128});
  return sizeof(float) * (kNarrowFloats + kWideFloats) * limits.multiprocessors;
}

ScoreShape ChooseScoreShape(const Geometry& geometry, int64_t tasks, int quartets,
                            const DeviceLimits& limits) {
  ScoreShape shape = {.teams = std::min(quartets, ScoreShape::kMaxTeams)};
  const auto bytes = [&] { return shape.shared_bytes(geometry) + ScoreShape::kFixedBytes; };
  const int by_registers = ScoreShape::ResidentTeams(geometry.head_dim) / shape.teams;
  // Four blocks on a multiprocessor take turns to load. Fewer need a second stage.
  shape.stages = by_registers < 4 ? ScoreShape::kMaxStages : 1;
  if (bytes() > limits.shared_bytes_per_block) --shape.stages;
  const int wave = limits.multiprocessors *
                   std::clamp(limits.shared_bytes_per_multiprocessor / bytes(), 1, by_registers);
  shape.blocks =
      static_cast<int>(std::min(tasks, RoundUp(CeilDiv(tasks, ScoreShape::kMaxTasks), wave)));
  return shape;
}

int ChooseSummaryBlocks(int64_t tasks, const DeviceLimits& limits) {
  return static_cast<int>(std::min<int64_t>(tasks, 32 * limits.multiprocessors));
}

DrawShape ChooseDrawShape(const Geometry& geometry, int lists, int stripes,
                          const DeviceLimits& limits) {
  const int warps = DrawingWarps(int64_t{lists} * stripes, DrawShape::WarpBytes(geometry), limits);
  return {stripes, std::min(warps, DrawShape::MostWarps(geometry.head_dim))};
}

StepShape ChooseStepShape(int lists, int stripes, const DeviceLimits& limits) {
  const int warps = DrawingWarps(int64_t{lists} * stripes, StepShape::kWarpBytes, limits);
  const int wave = limits.multiprocessors * StepShape::kMaxWarps / warps;
  // Beginning and ending a block takes about as long as a third of a stripe.
  const auto time = [&](int blocks) {
    return CeilDiv(int64_t{lists} * blocks, wave) * (3 * CeilDiv(stripes, blocks) + 1);
  };
  const std::array choices = {stripes, CeilDiv(stripes, 2),
                              CeilDiv(stripes, StepShape::kMostBlockStripes)};
  const int blocks = std::ranges::min(choices, {}, time);
  return {{stripes, warps}, blocks, int64_t{lists} * blocks < wave};
}

// A multiprocessor has registers for one selecting block of the largest size.
int SelectThreads(int wanted, int blocks, const DeviceLimits& limits) {
  const int abreast = std::clamp(CeilDiv(blocks, limits.multiprocessors), 1, kMostResidentBlocks);
  const int threads = std::clamp(wanted, 128, SelectShape::kMaxThreads / abreast);
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(threads)));
}

SelectShape ChooseSelectShape(int rows, int longest, int terms, const DeviceLimits& limits) {
  // Slices cost a second round of selection, which only a row of many is worth.
  constexpr int kSliceMasses = 8192;
  constexpr int kLongestSlice = 12288;
  const auto by_masses = static_cast<int>(int64_t{longest} * terms / kSliceMasses);
  const int wanted =
      std::max({1, CeilDiv(longest, kLongestSlice),
                by_masses < 8 ? 1 : std::min(by_masses, 2 * limits.multiprocessors / rows)});
  const int slice = RoundUp(CeilDiv(std::max(1, longest), wanted), 32);
  const int slices = CeilDiv(std::max(1, longest), slice);
  return {slice, slices, SelectThreads(slice / 2, rows * slices, limits)};
}

}  // namespace winnow::cuda
