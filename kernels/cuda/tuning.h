// How the kernels' work is shaped for a device. Nothing here changes a result beyond rounding, or
// a selection at all. docs/kernels.md has the reasoning.
#pragma once

#include <algorithm>

#include "kernels/cuda/primitives/stream.h"
#include "kernels/paged_batch.h"

namespace winnow::cuda {

// Shared memory holds rows in panels of this width. See panels.cuh.
inline constexpr int kPanelBytes = 128;

// There are two attention kernels. In the narrow one, each warp takes its own keys past all of a
// tile's columns. In the wide one, two warpgroups share the keys, and take 64 columns each, or half
// the channels each.
struct AttentionShape {
  static constexpr int kMaxStages = 3;
  static constexpr int kNarrowWarps = 4;
  static constexpr int kNarrowColumns = 8;
  static constexpr int kNarrowKeys = 16;
  static constexpr int kWideWarps = 8;
  static constexpr int kWideColumns = 64;
  static constexpr int kWideKeys = 64;
  // The most channels of output that a warpgroup has registers for.
  static constexpr int kWideChannels = 256;
  static_assert(kSlotAlignment % (kNarrowWarps * kNarrowKeys) == 0 &&
                kSlotAlignment % kWideKeys == 0);

  Geometry geometry;
  int tile_columns;
  int warps;
  int stages;

  constexpr bool wide() const { return tile_columns > kNarrowColumns; }
  constexpr int key_panels() const { return CeilDiv(geometry.key_bytes(), kPanelBytes); }
  constexpr int value_panels() const { return CeilDiv(geometry.value_bytes(), kPanelBytes); }
  constexpr int first_value_panel() const { return geometry.value_in_key ? 0 : key_panels(); }
  constexpr int stage_bytes() const {
    return std::max(key_panels(), first_value_panel() + value_panels()) * kPanelBytes *
           (wide() ? kWideKeys : kNarrowKeys);
  }
  constexpr int query_bytes() const { return tile_columns * key_panels() * kPanelBytes; }

  constexpr int partial_floats() const { return PagedBatch::PartialFloats(geometry); }
  // A narrow warp's partial results overwrite its stages at the end.
  constexpr int warp_bytes() const {
    return std::max(stages * stage_bytes(), kNarrowColumns * partial_floats() * 4);
  }
  constexpr int shared_bytes() const {
    return query_bytes() + (wide() ? stages * stage_bytes() : warps * warp_bytes());
  }
};

// On Hopper, a third kernel takes the wide tiles of prompts and drafts, for the usual dims.
struct PrefillShape {
  static constexpr int kColumns = 2 * AttentionShape::kWideColumns;
  static constexpr int kKeys = 128;
  static constexpr int kRingBytes = 64 << 10;  // For the stages of keys, and again of values.

  static constexpr int SharedBytes(const Geometry& g) {
    return kColumns * g.key_bytes() + 2 * kRingBytes;
  }
  // It takes no token with lists of its own. With few heads, those all go to the narrow kernel.
  static constexpr bool Serves(const Geometry& g, const Tiling& tiling, bool any_listed) {
    return !g.fp8 && (g.head_dim == 64 || g.head_dim == 128) && g.value_dim == g.head_dim &&
           (!any_listed || tiling.heads_per_kv <= AttentionShape::kNarrowColumns);
  }
};

// For tiles of up to this many columns.
AttentionShape ChooseAttentionShape(const Geometry& geometry, int columns,
                                    const DeviceLimits& limits);
// Long runs of large rows stream about 1% faster through two stages than through three.
AttentionShape ForExactTasks(AttentionShape shape);
// For runs of up to this many tokens.
Tiling ChooseTiling(const Geometry& geometry, int heads_per_kv, int most_tokens,
                    const DeviceLimits& limits);

// Enough for the partial results of any plan.
size_t MostPartialsBytes(const DeviceLimits& limits);

// A block scores the sketches of one span after another. Its teams of four warps share a span, and
// take a quartet of query heads each.
struct ScoreShape {
  static constexpr int kTeamThreads = 128;
  static constexpr int kMaxTeams = 4;
  static constexpr int kMaxStages = 2;
  static constexpr int kMaxTasks = 64;  // Of a block.
  static constexpr int kSpanGroups = kSpanTokens / kGroupTokens;
  // Neighbouring queries share a pass over the representations until they have this many.
  static constexpr int kEnoughQuartets = 8;

  // Shared memory: per team, and for the tasks and their pages with the driver's own.
  static constexpr int kTeamBytes = 2048;
  static constexpr int kFixedBytes = 7424;

  // Per thread. A multiprocessor has 512 for each thread of a team, and keeps 64 of them for the
  // kernel that runs beside this one.
  static constexpr int Registers(int head_dim) { return head_dim <= 128 ? 88 : 112; }
  static constexpr int ResidentTeams(int head_dim) { return (512 - 64) / Registers(head_dim); }

  int blocks;
  int teams;
  int stages;

  constexpr int shared_bytes(const Geometry& g) const {
    return stages * kSpanGroups * g.sketch().bytes() + teams * kTeamBytes;
  }
};

// A task is one head's span, and `quartets` the most that score one.
ScoreShape ChooseScoreShape(const Geometry& geometry, int64_t tasks, int quartets,
                            const DeviceLimits& limits);
// The same tasks over summaries, of which each block takes as many as it must.
int ChooseSummaryBlocks(int64_t tasks, const DeviceLimits& limits);

// A block draws from one stripe. Each of its warps ranks a chunk of keys at a time.
struct DrawShape {
  static constexpr int kMinWarps = 4;
  static constexpr int kMaxWarps = 16;
  static constexpr int kChunkGroups = 4;
  static constexpr int kChunkKeys = kChunkGroups * kGroupTokens;
  static constexpr int kFixedBytes = 23 << 10;  // Of shared memory, beside the warps' stages.

  static constexpr int kMaxStages = 2;

  // Long keys need twice the registers.
  static constexpr int MostWarps(int head_dim) {
    return head_dim <= 128 ? kMaxWarps : kMaxWarps / 2;
  }
  static constexpr int Stages(int head_dim) { return head_dim <= 256 ? kMaxStages : 1; }
  static constexpr int WarpBytes(const Geometry& g) {
    return Stages(g.head_dim) * kChunkGroups * g.sketch().bytes();
  }

  int stripes;  // The most that a token has.
  int warps;
};

// For this many KV heads of tokens.
DrawShape ChooseDrawShape(const Geometry& geometry, int lists, int stripes,
                          const DeviceLimits& limits);

// A block may go on to attend, if its registers can hold the output. It then takes several stripes
// in a row, where there are enough for that.
struct StepShape : DrawShape {
  static constexpr int kMostHeads = 8;
  static constexpr int kMostChannels = 128;
  // A warp's stages, which also hold its keys and values, and in the end its results.
  static constexpr int kWarpBytes = 2 * kChunkGroups * SketchLayout{kMostChannels / 32}.bytes();

  static constexpr int kMostBlockStripes = 4;

  int blocks;      // For each KV head of a token.
  bool rehearses;  // Whether the GPU has room for one more block, which sampled_step.cu explains.
};

StepShape ChooseStepShape(int lists, int stripes, const DeviceLimits& limits);

// A row of scores is cut into slices, with a block for each.
struct SelectShape {
  static constexpr int kMaxThreads = 1024;
  static constexpr int kFixedBytes = 24 << 10;  // Of shared memory, beside the slice.

  int slice;
  int slices;  // Of the longest row.
  int threads;
};

// The threads of each of so many blocks that select.
int SelectThreads(int wanted, int blocks, const DeviceLimits& limits);
// `terms` is how many masses make a score.
SelectShape ChooseSelectShape(int rows, int longest, int terms, const DeviceLimits& limits);

}  // namespace winnow::cuda
