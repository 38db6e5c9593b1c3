// A decode step's draw and attention in one kernel. A block takes a few stripes of one KV head of
// one token. It draws from each, and attends over those keys and the stripe's part of the fixed
// ones. A second kernel merges the stripes. A token that sees no more than its budget has
// only fixed keys.
//
// Between two layers, a model's weights push this code out of the L2 cache, and whoever reaches an
// instruction first must wait for it. So both kernels *rehearse* their last part while they
// have time: they run it on made-up input, and drop the result.
#include "kernels/cuda/primitives/find.cuh"
#include "kernels/cuda/primitives/overlap.cuh"
#include "kernels/cuda/sampling/stripe_attention.cuh"
#include "kernels/cuda/sampling/stripe_draw.cuh"
#include "kernels/leftovers.h"

namespace winnow::cuda {
namespace {

constexpr int kAttendingWarps = Stripes::kMostDrawn / 32;
constexpr int kMergingWarps = 4;
constexpr int kMostPartialFloats =
    PagedBatch::PartialFloats({.value_dim = StepShape::kMostChannels});

__device__ const __align__(16) float kZeros[kMostPartialFloats] = {};

// A query head's partial results, one for each stripe.
__device__ float* ResultsOf(const PagedBatch& batch, int row, int q_head, int stripes) {
  return batch.partials + (int64_t{row} * batch.q_heads() + q_head) * stripes *
                              PagedBatch::PartialFloats(batch.geometry());
}

// What a block works on. One warp works it out. It lives in shared memory, since the kernel has no
// registers to spare.
struct BlockStripes {
  struct Part {
    Stripe stripe;
    Range fixed;  // Those of the query's fixed keys that it attends over.
  };

  SampledQueryFields query;
  const Quartet* quartets;
  Part parts[StepShape::kMostBlockStripes];
  // A query head's results are those of all stripes, side by side.
  float* results;
  int results_per_head;
  bool draws;

  __device__ void Describe(const SampledQueryFields& fields, const Quartet* own, float* own_results,
                           int first_stripe, const StepShape& shape) {
    if (Lane() == 0) {
      new (&query) SampledQueryFields(fields);
      quartets = own;
      results = own_results;
      results_per_head = shape.stripes;
      draws = true;
    }
    if (Lane() >= StepShape::kMostBlockStripes) return;
    const int number = first_stripe + Lane() * shape.blocks;
    const int count = fields.stripes.fixed();
    const Range fixed = Range{0, count}.within(number, CeilDiv(count, shape.stripes));
    parts[Lane()] = {fields.stripes[number], {fixed.begin, max(fixed.begin, fixed.end)}};
  }

  // After Describe(). The block then skips the draw, and attends while the others are drawing.
  __device__ void Rehearse(DrawMemory<StepShape::kMostHeads>& memory) {
    static_assert(sizeof(memory.ranks.pile) >= sizeof(kZeros) * StepShape::kMostHeads);
    __syncwarp();
    for (int i = Lane(); i <= Stripes::kMostDrawn; i += 32) {
      memory.ranks.best[i] = KeyRank::Of(1, query.stripes.candidates.begin);
    }
    if (Lane() < StepShape::kMostHeads) memory.log_totals[Lane()] = 0;
    if (Lane() > 0) return;
    query.reports_list = false;
    results = reinterpret_cast<float*>(memory.ranks.pile);
    results_per_head = 1;
    draws = false;
    for (int i = 1; i < StepShape::kMostBlockStripes; ++i) parts[i].stripe.number = INT_MAX;
  }
};

// By the first warps. It leaves the stripe's partial results among those of the query heads, and
// the warps' stages free for the copy engine.
template <typename T, typename Element>
__device__ void Attend(const DrawnKeys& drawn, Range fixed, int warp, std::byte* stages,
                       const BlockStripes& block) {
  const Geometry& g = drawn.query.pool.geometry;
  std::byte* own = stages + warp * StepShape::kWarpBytes;
  StripeAttention<T, Element> attention(own);
#pragma unroll 1
  for (int first = 32 * warp; first < drawn.count() + fixed.size(); first += 32 * kAttendingWarps) {
    attention.Attend(drawn, fixed, first);
  }
  attention.Store(g, drawn.query.heads_per_kv, reinterpret_cast<float*>(own));
  SyncThreads(1, 32 * kAttendingWarps);
  const int floats = PagedBatch::PartialFloats(g);
#pragma unroll 1
  for (int member = warp; member < drawn.query.heads_per_kv; member += kAttendingWarps) {
    const Partials partials = {reinterpret_cast<float*>(stages) + member * floats,
                               StepShape::kWarpBytes / 4, kAttendingWarps, g.value_dim};
    partials.MergeInto<kAttendingWarps>(
        block.results + (member * block.results_per_head + drawn.stripe.number) * floats);
  }
  PublishShared();
  SyncThreads(1, 32 * kAttendingWarps);
}

template <typename T, typename Element>
__global__ void __launch_bounds__(32 * StepShape::kMaxWarps)
    SampledStepKernel(const __grid_constant__ Round round,
                      const __grid_constant__ StepShape shape) {
  extern __shared__ __align__(16) std::byte shared[];
  __shared__ DrawMemory<StepShape::kMostHeads> memory;
  __shared__ SharedArray<BlockStripes, 1> block_memory;
  __shared__ SharedArray<PartMasses, 1> fixed_memory;
  PartMasses& fixed_masses = *fixed_memory.data();
  BlockStripes& block = *block_memory.data();
  const PagedBatch& batch = round.batch;
  const Geometry& g = batch.geometry();
  // A block past the last row rehearses the first block's work.
  const auto list = static_cast<int>(blockIdx.x / shape.blocks);
  const bool rehearses = list == batch.rows * g.kv_heads;
  const int kv_head = list % g.kv_heads;
  const int row = rehearses ? 0 : list / g.kv_heads;
  const int rows = batch.work().rows;
  const QueryRun& run = WarpFind::Run(batch, &Work::rows, row);
  if (row >= rows || !run.attends()) return PassOnPrevious();
  const int nth = row - run.before.rows;
  WarpStages stages = memory.OpenStages(shared, StepShape::kWarpBytes);
  if (stages.warp == 0) {
    block.Describe(SampledQueryFields::Of(batch, run, nth, kv_head),
                   TokenRecord(round, run.before.scored + nth).quartets(kv_head),
                   ResultsOf(batch, row, kv_head * batch.tiling.heads_per_kv, shape.stripes),
                   static_cast<int>(blockIdx.x % shape.blocks), shape);
    if (rehearses) block.Rehearse(memory);
  }
  __syncthreads();

  // Each phase loads the fields that it needs, so that none stays in a register through the others.
  const auto load_query = [&] { return SampledQuery(block.query, batch.pool); };
  bool measured = false;  // The fixed keys.
#pragma unroll 1
  for (int i = 0; i * shape.blocks < shape.stripes; ++i) {
    const auto& [stripe, fixed] = block.parts[i];
    if (stripe.groups > 0 && block.draws) {
      const SampledQuery query = load_query();
      StripeDraw<1> draw(query, stripe, block.quartets, memory, stages);
      if (i == 0) FollowPrevious();
      if (!std::exchange(measured, true))
        SumFixedKeys<T, Element>(load_query(), 0, stages.warp, fixed_masses);
      draw.Draw([&](int /*member*/) {
        return fixed_masses.Whole(FixedParts(load_query()), query.heads_per_kv).value();
      });
    } else if (i == 0) {
      FollowPrevious();
    }

    const SampledQuery query = load_query();
    const DrawnKeys drawn = {query, stripe, memory.ranks.best, memory.log_totals, block.quartets};
    if (query.reports_list && stripe.number < query.stripes.count) {
      drawn.List(std::identity());
      __syncthreads();
    }
    if (stages.warp < kAttendingWarps && stripe.number < shape.stripes) {
      Attend<T, Element>(drawn, fixed, stages.warp, shared, block);
    }
  }
}

// A warp per query head and row.
template <typename T>
__global__ void __launch_bounds__(32 * kMergingWarps)
    MergeStripesKernel(const __grid_constant__ PagedBatch batch, int stripes) {
  const auto row = static_cast<int>(blockIdx.y);
  const int q_head = static_cast<int>(blockIdx.x) * kMergingWarps + Warp();
  if (q_head >= batch.q_heads()) return;
  if (q_head == 0) FillLeftovers<WarpFind>(batch, row, Lane(), 32);
  const QueryRun& run = WarpFind::Run(batch, &Work::rows, row);
  if (row >= batch.work().rows || !run.attends()) return FollowPrevious();
  const int heads_per_kv = batch.tiling.heads_per_kv;
  const int column = (row - run.before.rows) * heads_per_kv + q_head % heads_per_kv;
  const Destination<T> to(Column::Of(batch, run, column, q_head / heads_per_kv));
  const Partials results = {ResultsOf(batch, row, q_head, stripes),
                            PagedBatch::PartialFloats(batch.geometry()), stripes,
                            batch.geometry().value_dim};
  __shared__ __align__(16) float dropped[kMergingWarps][kMostPartialFloats];
  // As a loop, both passes run the same instructions.
#pragma unroll 1
  for (int rehearsals = row == 0 ? 1 : 0; rehearsals >= 0; --rehearsals) {
    Partials from = results;
    Destination<T> into = to;
    if (rehearsals > 0) {
      from.data = kZeros;
      from.stride = 0;
      into.output = reinterpret_cast<T*>(dropped[Warp()]);
      into.lse = &dropped[Warp()][StepShape::kMostChannels];
    } else {
      FollowPrevious();
    }
    from.Finish<16>(into);
  }
}

}  // namespace

void SampledStep(const Round& round, const StepShape& shape, Stream stream) {
  const PagedBatch& batch = round.batch;
  const Geometry& g = batch.geometry();
  const int blocks = shape.blocks * g.kv_heads * batch.rows + (shape.rehearses ? 1 : 0);
  const Grid grid = {dim3(blocks), 32 * shape.warps, shape.warps * StepShape::kWarpBytes};
  ForHalfType(g.dtype, [&]<typename T>(T) {
    Launch(g.fp8 ? SampledStepKernel<T, Fp8> : SampledStepKernel<T, T>, grid, stream, round, shape);
  });
}

void MergeStripes(const PagedBatch& batch, int stripes, Stream stream) {
  const Grid grid = {dim3(CeilDiv(batch.q_heads(), kMergingWarps), batch.rows), 32 * kMergingWarps};
  ForHalfType(batch.geometry().dtype,
              [&]<typename T>(T) { Launch(MergeStripesKernel<T>, grid, stream, batch, stripes); });
}

}  // namespace winnow::cuda
