// Scores candidate blocks from their `mean` or `min_max` summaries. A mean is its own bounds.
#include "kernels/cuda/scoring.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerBlock = 8;

template <typename T>
__global__ void __launch_bounds__(kThreads) ScoreSpans(ScoreWork work) {
  const Geometry& g = work.queries.geometry;
  const SpanTask task(work);
  const int heads = work.queries.group();
  const int lane = static_cast<int>(threadIdx.x) % kLanesPerBlock;
  static_assert(kSpanTokens / kMaxBlockSize * kLanesPerBlock % 32 == 0, "warps stay whole");

  for (int unit = static_cast<int>(threadIdx.x) / kLanesPerBlock; unit < g.span_units();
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
        Masses(query.scoring, head)[block] =
            g.representation == Representation::kMean ? logit : SoftCap(logit, query.soft_cap);
      }
    }
  }
}

}  // namespace

void ScoreSummaries(const ScoreWork& work, cudaStream_t stream) {
  const Geometry& g = work.queries.geometry;
  ForCacheType(g.dtype, [&]<typename T>(T) {
    ScoreSpans<T><<<work.total_spans * g.kv_heads, kThreads, 0, stream>>>(work);
  });
}

}  // namespace winnow::cuda
