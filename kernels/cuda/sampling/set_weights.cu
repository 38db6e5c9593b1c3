// Gives the drawn keys their weights, from their true logits: a block per stripe, KV head and
// token, and a warp for each 16 keys. See docs/selection.md.
#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/find.cuh"
#include "kernels/cuda/primitives/overlap.cuh"
#include "kernels/cuda/sampling/key_weights.cuh"
#include "kernels/cuda/selection/exact_logits.cuh"

namespace winnow::cuda {
namespace {

constexpr int kStripeWarps = Stripes::kMostDrawn / 16;

// `extra` is what each of the lane's two keys stands for beyond itself.
template <typename T>
__device__ void SumSkipped(const ExactLogits<T>& exact, const float (&extra)[2], int heads_per_kv,
                           HeadBar* bars) {
  constexpr int kHeads = ExactLogits<T>::kHeads;
  __shared__ float masses[kHeads][kStripeWarps];
  for (int member = 0; member < heads_per_kv; member += kHeads) {
    float logits[4];
    exact.Compute(member, logits);
    for (int i = 0; i < 2; ++i) {
      const LogSum own = LogSum{logits[i], extra[0]} + LogSum{logits[i + 2], extra[1]};
      const float mass = own.OverLanes<4>().value();
      if (Lane() < 4) masses[exact.Column(i)][Warp()] = mass;
    }
    __syncthreads();
    const LogSum own = LogSum::Of(masses[Warp()][Lane() % kStripeWarps]);
    const float mass = own.OverLanes<1, kStripeWarps>().value();
    static_assert(kHeads == kStripeWarps);
    if (Lane() == 0 && member + Warp() < heads_per_kv) bars[member + Warp()].skipped = mass;
    __syncthreads();
  }
}

template <typename T>
__global__ void __launch_bounds__(32 * kStripeWarps)
    SetWeightsKernel(const __grid_constant__ PagedBatch batch) {
  using Exact = ExactLogits<T>;
  const auto token = static_cast<int>(blockIdx.x / batch.geometry().kv_heads);
  if (token >= batch.work().scored) return PassOnPrevious();
  const QueryRun& run = WarpFind::Run(batch, &Work::scored, token);
  if (!run.sampled() || !run.attends()) return PassOnPrevious();
  const SampledQuery query(batch, run, token - run.before.scored,
                           static_cast<int>(blockIdx.x % batch.geometry().kv_heads));
  const int drawn = query.stripes.drawn;
  FollowPrevious();

  for (auto stripe = static_cast<int>(blockIdx.y); stripe < query.stripes.count;
       stripe += static_cast<int>(gridDim.y)) {
    HeadBar* bars = query.bars(stripe);
    if (query.stripes[stripe].keys <= drawn) {
      for (int i = Thread(); i < query.heads_per_kv; i += Threads()) bars[i].skipped = -kInfinity;
      continue;
    }
    const auto nth = [&](int row) { return Exact::kKeys * Warp() + row; };
    const auto entry = [&](int row) { return stripe * drawn + min(nth(row), drawn - 1); };
    const Exact exact(query, [&](int row) { return query.Key(entry(row)); });
    const int own = Lane() % Exact::kKeys;
    const float magnitude = query.Magnitude(entry(own));
    KeyWeights<1> weights;
#pragma unroll 1
    for (int first = 0; first < query.heads_per_kv; first += Exact::kHeads) {
      float logits[1][4];
      exact.Compute(first, logits[0]);
      weights.Add(
          logits, [&](int i) { return first + Exact::Column(i) < query.heads_per_kv; },
          [&](int i) { return bars[min(first + Exact::Column(i), query.heads_per_kv - 1)]; });
    }

    const float weight = weights.OfKey(own, magnitude);
    if (Lane() == own && nth(own) < drawn) query.weight(entry(own)) = weight;
    float extra[2];
    for (int half = 0; half < 2; ++half) {
      extra[half] = __shfl_sync(kWholeWarp, nth(own) < drawn ? weight - 1 : 0, Exact::Row(half));
    }
    if (query.weighed) SumSkipped(exact, extra, query.heads_per_kv, bars);
  }
}

}  // namespace

void SetWeights(const PagedBatch& batch, const Bounds& bounds, Stream stream) {
  constexpr int kMostRows = 65535;  // Of a grid.
  const Geometry& g = batch.geometry();
  const dim3 blocks(bounds.work.scored * g.kv_heads, std::min(bounds.most_stripes, kMostRows));
  ForCacheType(g.dtype, [&]<typename T>(T) {
    Launch(SetWeightsKernel<T>, {.blocks = blocks, .threads = 32 * kStripeWarps, .needs_l1 = true},
           g.head_dim > 256 ? stream.serial() : stream, batch);
  });
}

}  // namespace winnow::cuda
