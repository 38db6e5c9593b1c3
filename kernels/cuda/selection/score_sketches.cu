// Estimates the attention mass of every candidate block from its sketches. A head's masses never
// depend on the heads that are scored beside it.
#include "kernels/cuda/primitives/overlap.cuh"
#include "kernels/cuda/primitives/shared_fetch.cuh"
#include "kernels/cuda/selection/sketch_products.cuh"
#include "kernels/cuda/selection/span_tasks.cuh"

namespace winnow::cuda {
namespace {

constexpr int kSpanParts = kSpanTokens / 16;

// The log masses of the lane's two halves, for logits of any size and with a soft cap.
template <int kSteps>
__device__ float2 CarefulMasses(const LaneSketches<kSteps>& sketches,
                                const LaneQuery<kSteps>& query, float base, float slope) {
  LogSum masses[2];
  sketches.template ForEachKey<1>(
      query.planes, [&](int half, int /*nth*/, float set, float magnitude) {
        const float product = (set * 0x1p100F * 0x1p50F - query.code_sum) *
                              (magnitude / LaneSketches<kSteps>::kMagnitudeFactor);
        masses[half].Add(SoftCap(fmaf(slope, product, base), query.soft_cap));
      });
  return {masses[0].value(), masses[1].value()};
}

// The same, but it first tries to sum exponentials around the group's mean without looking for the
// largest. That works unless a logit is some 70 away from it.
template <int kSteps>
__device__ float2 Masses(const LaneSketches<kSteps>& sketches, const LaneQuery<kSteps>& query) {
  const auto [base, slope] = sketches.LineFor(query);
  // These also undo the factors that `set` and `magnitude` come with.
  const float weight = slope * (kLog2E * 0x1p101F);
  const float bias = slope * (kLog2E * -0x1p-49F) * query.code_sum;
  float sums[2] = {};
  sketches.template ForEachKey<kSteps == 1 ? 4 : 1>(
      query.planes, [&](int half, int /*nth*/, float set, float magnitude) {
        sums[half] += Exp2(magnitude * fmaf(set, weight, bias));
      });

  const float2 masses = {__fadd_rn(base, Log(sums[0])), __fadd_rn(base, Log(sums[1]))};
  const auto in_range = [](float sum) { return 0x1p-100F < sum && sum < kInfinity; };
  const bool good = in_range(sums[0]) && in_range(sums[1]) && query.soft_cap == 0;
  if (__all_sync(kWholeWarp, good)) return masses;
  const float2 careful = CarefulMasses(sketches, query, base, slope);
  return good ? masses : careful;
}

// One warp stores one head's masses in a span, and their sum. They come as `parts` of 16 keys.
__device__ void Store(const Geometry& g, const MassArrays& arrays, int span, const float* parts) {
  const int shift = g.block_shift() - 4;
  float masses[2] = {parts[Lane()], parts[Lane() + 32]};
  for (int lanes = 1; lanes < 1 << shift; lanes *= 2) {
    for (float& mass : masses) {
      mass = (LogSum::Of(mass) + LogSum::Of(__shfl_xor_sync(kWholeWarp, mass, lanes))).value();
    }
  }
  bool any = false;
  for (int i = 0; i < 2; ++i) {
    const int part = span * kSpanParts + 32 * i + Lane();
    const int block = part >> shift;
    const bool counts = block << shift == part && arrays.candidates.contains(block);
    if (counts) arrays.masses[block] = masses[i];
    masses[i] = counts ? masses[i] : -kInfinity;
    any |= counts;
  }
  const float top = LaneMax(fmaxf(-FLT_MAX, fmaxf(masses[0], masses[1])));
  const LogSum total = {top, LaneSum(Exp(masses[0] - top) + Exp(masses[1] - top))};
  if (__any_sync(kWholeWarp, any) && Lane() == 0) arrays.span_masses[span] = total.value();
}

template <int kSteps>
__global__ void __maxnreg__(ScoreShape::Registers(128 * kSteps))
    ScoreSpans(const __grid_constant__ Round round, const __grid_constant__ ScoreShape shape) {
  constexpr int kGroups = ScoreShape::kSpanGroups;
  static_assert(kGroups * SharedFetch::kPieceLanes == ScoreShape::kTeamThreads);
  extern __shared__ __align__(16) std::byte stages[];
  __shared__ SharedFetch fetches[ScoreShape::kMaxStages];
  __shared__ SharedArray<SpanTask, ScoreShape::kMaxTasks> task_memory;
  __shared__ int pages[ScoreShape::kMaxTasks][kGroups];
  SpanTask* tasks = task_memory.data();
  const PagePool& pool = round.batch.pool;
  const Geometry& g = pool.geometry;
  const int bytes = kGroups * g.sketch().bytes();

  // All of the block's pages are looked up at once, and the first fetched while queries are
  // rounded. In place of a group that has no candidates comes the nearest that has.
  const SpanTasks all(round);
  const auto block = static_cast<int>(blockIdx.x);
  const int count = all.count() / shape.blocks + (block < all.count() % shape.blocks);
  const int first = all.count() / shape.blocks * block + min(block, all.count() % shape.blocks);
  if (count == 0) return PassOnPrevious();
  if (Thread() < count) tasks[Thread()] = all[first + Thread()];
  if (Thread() < shape.stages) fetches[Thread()].Open(kGroups);
  __syncthreads();
  const auto group_of = [&](const SpanTask& task, int nth) {
    return max(task.units.begin, min(task.span * kGroups + nth, task.units.end - 1));
  };
#pragma unroll 4
  for (int i = Thread(); i < count * kGroups; i += Threads()) {
    const SpanTask& task = tasks[i / kGroups];
    pages[i / kGroups][i % kGroups] =
        task.table[pool.TableIndex(group_of(task, i % kGroups) * kGroupTokens)];
  }
  __syncthreads();
  const auto order = [&](int task, int stage) {
    const int nth = Thread() / SharedFetch::kPieceLanes;
    if (task >= count || nth >= kGroups) return;
    const std::byte* sketch =
        pool.UnitInPage(pages[task][nth], tasks[task].kv_head, group_of(tasks[task], nth));
    fetches[stage].Order(stages + stage * bytes + nth * g.sketch().bytes(), sketch,
                         g.sketch().bytes());
  };
  for (int stage = 0; stage < shape.stages; ++stage) order(stage, stage);

  const int team = UniformWarp() / 4;
  // For even and odd passes, a row per head.
  auto* parts =
      reinterpret_cast<float (*)[4][kSpanParts]>(stages + shape.stages * bytes) + 2 * team;
  static_assert(2 * sizeof *parts == ScoreShape::kTeamBytes && ScoreShape::kMaxStages == 2);
  const int per_query = CeilDiv(round.batch.tiling.heads_per_kv, 4);
  LaneQuery<kSteps> query;
  MassArrays arrays;
  int held = -1;
  FollowPrevious();

  for (int i = 0, pass = 0; i < count; ++i) {
    const SpanTask task = tasks[i];
    const int stage = i & (shape.stages - 1);
    const auto sketches = LaneSketches<kSteps>::In(stages + stage * bytes, g.sketch());

    // Each pass takes a quartet per team. They are numbered through all tokens.
    const int end = task.tokens.end * per_query;
    for (int next = task.tokens.begin * per_query; next < end; pass ^= 1) {
      const int own = next + team;
      next += shape.teams;
      if (own < end) {
        if (const int wanted = own * g.kv_heads + task.kv_head; held != wanted) {
          const TokenRecord record(round, own / per_query);
          const Quartet& quartet = record.quartets(task.kv_head)[own % per_query];
          query.Load(quartet, g.head_dim);
          arrays = quartet.heads[Warp() % 4].arrays;
          held = wanted;
        }
        fetches[stage].Await(i >> (shape.stages - 1));
        *reinterpret_cast<float2*>(&parts[pass][Lane() % 4][sketches.first_key() / 16]) =
            Masses(sketches, query);
      }
      __syncthreads();
      if (next >= end) order(i + shape.stages, stage);
      if (own < end) Store(g, arrays, task.span, parts[pass][Warp() % 4]);
    }
  }
}

}  // namespace

void ScoreSketches(const Round& round, const ScoreShape& shape, Stream stream) {
  const Geometry& g = round.batch.geometry();
  Launch(g.head_dim <= 128   ? ScoreSpans<1>
         : g.head_dim <= 256 ? ScoreSpans<2>
                             : ScoreSpans<kMaxSignSteps>,
         {dim3(shape.blocks), shape.teams * ScoreShape::kTeamThreads, shape.shared_bytes(g)},
         stream, round, shape);
}

}  // namespace winnow::cuda
