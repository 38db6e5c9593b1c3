// Scores candidate blocks from their `mean` or `min_max` summaries. A mean is its own bounds.
#include "kernels/cuda/primitives/overlap.cuh"
#include "kernels/cuda/selection/scoring.cuh"
#include "kernels/cuda/selection/span_tasks.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerBlock = 8;

template <typename T>
__device__ void ScoreBlocks(const Round& round, const SpanTask& task) {
  const Geometry& g = round.batch.geometry();
  const int heads_per_kv = round.batch.tiling.heads_per_kv;
  const int span_blocks = kSpanTokens / g.block_size;
  const int lane = Thread() % kLanesPerBlock;
  static_assert(kSpanTokens / kMaxBlockSize * kLanesPerBlock % 32 == 0, "warps stay whole");

  for (int nth = Thread() / kLanesPerBlock; nth < span_blocks; nth += kThreads / kLanesPerBlock) {
    const int block = task.span * span_blocks + nth;
    const int stored = max(task.units.begin, min(block, task.units.end - 1));
    const std::byte* minima = round.batch.pool.Unit({nullptr, task.table}, task.kv_head, stored);
    const std::byte* maxima = minima + g.unit_bytes() - g.key_bytes();
    for (int column = 0; column < task.tokens.size() * heads_per_kv; ++column) {
      const ScoredQuery& query =
          TokenRecord(round, task.tokens.begin + column / heads_per_kv).query();
      const int head = task.kv_head * heads_per_kv + column % heads_per_kv;
      float sum = 0;
      for (int i = lane; i < g.key_bytes() / 16; i += kLanesPerBlock) {
        const auto q = Chunk<T>::At(query.q_of(head), i);
        const auto low = Chunk<T>::At(minima, i);
        const auto high = Chunk<T>::At(maxima, i);
        for (int c = 0; c < Chunk<T>::kSize; ++c) sum += fmaxf(q[c] * low[c], q[c] * high[c]);
      }
      const float logit = query.scale * LaneSum<1, kLanesPerBlock>(sum);
      if (lane == 0 && query.candidates.contains(block)) {
        query.masses_of(head)[block] =
            g.representation == Representation::kMean ? logit : SoftCap(logit, query.soft_cap);
      }
    }
  }
}

// A warp per head.
__device__ void SumSpan(const Round& round, const SpanTask& task) {
  const Geometry& g = round.batch.geometry();
  const int heads_per_kv = round.batch.tiling.heads_per_kv;
  const int span_blocks = kSpanTokens / g.block_size;
  for (int column = Warp(); column < task.tokens.size() * heads_per_kv; column += kThreads / 32) {
    const TokenRecord record(round, task.tokens.begin + column / heads_per_kv);
    const ScoredQuery& query = record.query();
    const int head = task.kv_head * heads_per_kv + column % heads_per_kv;
    LogSum mass;
    for (int nth = Lane(); nth < span_blocks; nth += 32) {
      const int block = task.span * span_blocks + nth;
      if (query.candidates.contains(block)) mass.Add(query.masses_of(head)[block]);
    }
    mass = mass.OverLanes();
    if (Lane() == 0 && g.SpansOf(query.candidates).contains(task.span)) {
      record.span_masses(head, query.candidates)[task.span] = mass.value();
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) ScoreSpans(const __grid_constant__ Round round) {
  const SpanTasks tasks(round);
  FollowPrevious();
  for (auto i = static_cast<int>(blockIdx.x); i < tasks.count(); i += static_cast<int>(gridDim.x)) {
    const SpanTask task = tasks[i];
    ScoreBlocks<T>(round, task);
    if (round.batch.geometry().representation == Representation::kMean) continue;
    __syncthreads();
    SumSpan(round, task);
  }
}

}  // namespace

void ScoreSummaries(const Round& round, int blocks, Stream stream) {
  ForCacheType(round.batch.geometry().dtype, [&]<typename T>(T) {
    Launch(ScoreSpans<T>, {dim3(blocks), kThreads}, stream, round);
  });
}

}  // namespace winnow::cuda
