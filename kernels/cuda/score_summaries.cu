// Scores candidate blocks from their `mean` or `min_max` summaries. A mean is its own bounds.
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/scoring.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerBlock = 8;

template <typename T>
__global__ void __launch_bounds__(kThreads) ScoreSpans(const __grid_constant__ ScoreWork work) {
  FollowPrevious();
  const Geometry& g = work.queries.geometry;
  const SpanTask task = SpanTask::At(work, static_cast<int>(blockIdx.x));
  const int heads = work.queries.group;
  const int lane = Thread() % kLanesPerBlock;
  static_assert(kSpanTokens / kMaxBlockSize * kLanesPerBlock % 32 == 0, "warps stay whole");

  for (int unit = Thread() / kLanesPerBlock; unit < g.span_units();
       unit += kThreads / kLanesPerBlock) {
    const int block = task.span * g.span_units() + unit;
    const std::byte* minima = task.data + g.summary_offset(0, unit);
    const std::byte* maxima = minima + g.summary_bytes() - g.key_bytes();
    for (int column = 0; column < task.queries.size() * heads; ++column) {
      const Query& query = work.queries.data[task.queries.begin + column / heads];
      const int head = task.kv_head * heads + column % heads;
      float sum = 0;
      for (int i = lane; i < g.key_bytes() / 16; i += kLanesPerBlock) {
        const auto q = Chunk<T>::At(query.q + int64_t{head} * g.key_bytes(), i);
        const auto low = Chunk<T>::At(minima, i);
        const auto high = Chunk<T>::At(maxima, i);
        for (int c = 0; c < Chunk<T>::kSize; ++c) sum += fmaxf(q[c] * low[c], q[c] * high[c]);
      }
      const float logit = query.scale * LaneSum<1, kLanesPerBlock>(sum);
      if (lane == 0 && query.scoring.candidates.contains(block)) {
        query.scoring.masses_of(head)[block] =
            g.representation == Representation::kMean ? logit : SoftCap(logit, query.soft_cap);
      }
    }
  }
  if (g.representation == Representation::kMean) return;

  // A warp per head sums the span.
  __syncthreads();
  for (int column = Warp(); column < task.queries.size() * heads; column += kThreads / 32) {
    const Scoring& scoring = work.queries.data[task.queries.begin + column / heads].scoring;
    const Notes notes(work.queries, scoring);
    const int head = task.kv_head * heads + column % heads;
    LogSum mass;
    for (int unit = Lane(); unit < g.span_units(); unit += 32) {
      const int block = task.span * g.span_units() + unit;
      if (scoring.candidates.contains(block)) mass.Add(scoring.masses_of(head)[block]);
    }
    mass = mass.OverLanes();
    if (Lane() == 0 && notes.spans().contains(task.span)) {
      notes.span_masses(head)[task.span] = mass.value();
    }
  }
}

}  // namespace

void ScoreSummaries(const ScoreWork& work, Stream stream) {
  const Geometry& g = work.queries.geometry;
  ForCacheType(g.dtype, [&]<typename T>(T) {
    Launch(ScoreSpans<T>, {dim3(work.total_spans * g.kv_heads), kThreads}, stream, work);
  });
}

}  // namespace winnow::cuda
