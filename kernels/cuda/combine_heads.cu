// Turns each query head's masses into shares of its attention, and sums those into scores.
//
// Every sum runs in an order fixed by the query alone, so scores do not depend on the batch.
#include "kernels/cuda/scoring.cuh"

namespace winnow::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = 32 * kWarps;
constexpr int kLanesPerKey = 4;

// The exact mass of the tokens in view that lie outside the candidates.
template <typename T>
__device__ LogSum MassAlwaysRead(const Geometry& g, const Query& query, int q_head, int kv_head) {
  const Range candidates = query.scoring.candidates;
  const int leading =
      max(0, min(candidates.begin * g.block_size, query.view.end) - query.view.begin);
  const int trailing = max(query.view.begin + leading, candidates.end * g.block_size);
  const int count = leading + max(0, query.view.end - trailing);

  LogSum mass;
  for (int first = 0; first < count; first += kThreads / kLanesPerKey) {
    const int i = first + static_cast<int>(threadIdx.x) / kLanesPerKey;
    float sum = 0;
    if (i < count) {
      const int token = i < leading ? query.view.begin + i : trailing + i - leading;
      const std::byte* key = g.key(query.pages, kv_head, token);
#pragma unroll 4
      for (int chunk = Lane() % kLanesPerKey; chunk < g.key_bytes() / 16; chunk += kLanesPerKey) {
        const auto q = Chunk<T>::At(query.q + int64_t{q_head} * g.key_bytes(), chunk);
        const auto k = Chunk<T>::At(key, chunk);
        for (int c = 0; c < Chunk<T>::kSize; ++c) sum += q[c] * k[c];
      }
    }
    sum = LaneSum<1, kLanesPerKey>(sum);
    if (i < count && Lane() % kLanesPerKey == 0) {
      mass.Add(SoftCap(query.scale * sum, query.soft_cap));
    }
  }
  return mass;
}

// A block per query head.
template <typename T>
__global__ void __launch_bounds__(kThreads) SumMasses(Queries queries) {
  __shared__ float warp_totals[kWarps];
  const Query query = queries.data[blockIdx.y];
  const int head = static_cast<int>(blockIdx.x);
  const float* masses = Masses(query.scoring, head);

  LogSum total = MassAlwaysRead<T>(queries.geometry, query, head, head / queries.group());
  const Range candidates = query.scoring.candidates;
#pragma unroll 8
  for (int i = candidates.begin + static_cast<int>(threadIdx.x); i < candidates.end;
       i += kThreads) {
    total.Add(__ldg(masses + i));
  }
  total = total.OverWarp();
  if (Lane() == 0) warp_totals[Warp()] = total.value();
  __syncthreads();
  if (Warp() > 0) return;
  total = {};
  if (Lane() < kWarps) total.Add(warp_totals[Lane()]);
  total = total.OverWarp();
  if (Lane() == 0) Prepared(query, head).total = total.value();
}

// A thread per score.
__global__ void __launch_bounds__(kThreads) SumShares(Queries queries) {
  const Query query = queries.data[blockIdx.z];
  const Scoring& scoring = query.scoring;
  const int kv_head = static_cast<int>(blockIdx.y);
  const int index = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (index >= scoring.blocks.size()) return;

  const int block = scoring.blocks.begin + index;
  float score = kInfinity;
  if (scoring.candidates.contains(block)) {
    const Range voters = scoring.voters(kv_head, queries.group(), queries.q_heads);
    const bool linear = queries.geometry.representation == Representation::kMean;
    float sum = 0;
    LogSum shares;
#pragma unroll 4
    for (int head = voters.begin; head < voters.end; ++head) {
      const float mass = __ldg(Masses(scoring, head) + block);
      linear ? void(sum += mass) : shares.Add(mass - __ldg(&Prepared(query, head).total));
    }
    score = linear ? sum / static_cast<float>(voters.size()) : shares.value();
  }
  scoring.scores[int64_t{kv_head} * scoring.blocks.size() + index] = score;
}

}  // namespace

void CombineHeads(const ScoreWork& work, cudaStream_t stream) {
  const Queries& queries = work.queries;
  if (queries.geometry.representation != Representation::kMean) {
    ForCacheType(queries.geometry.dtype, [&]<typename T>(T) {
      SumMasses<T><<<dim3(queries.q_heads, queries.count), kThreads, 0, stream>>>(queries);
    });
  }
  const dim3 grid(CeilDiv(work.most_blocks, kThreads), queries.geometry.kv_heads, queries.count);
  SumShares<<<grid, kThreads, 0, stream>>>(queries);
}

}  // namespace winnow::cuda
