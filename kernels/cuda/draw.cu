// Draws the keys of the tokens that sample: a block per stripe, KV head and token. See
// docs/selection.md.
#include "kernels/cuda/best_ranks.cuh"
#include "kernels/cuda/exact_logits.cuh"
#include "kernels/cuda/find.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/stripe_pass.cuh"

namespace winnow::cuda {
namespace {

// A sum over a stripe is cut into this many parts however many warps there are, so that it rounds
// the same in any batch.
constexpr int kParts = DrawShape::kMaxWarps;

// For up to 8 heads. `part(n)` is by a warp, and stores each head's nth part of the sum in
// `masses`. Then one thread for each of the heads calls `take(head, sum)`.
template <typename Part, typename Take>
__device__ void SumParts(int heads, const Part& part, const Take& take) {
  __shared__ SharedArray<LogSum, 8 * kParts> memory;
  LogSum* masses = memory.data();
  for (int n = Warp(); n < kParts; n += Threads() / 32) part(n, masses + 8 * n);
  __syncthreads();
  // A block has at least 8 * kParts threads.
  const int head = Thread() / kParts;
  const LogSum own = head < heads ? masses[8 * (Thread() % kParts) + head] : LogSum{};
  const LogSum sum = own.OverLanes<1, kParts>();
  if (head < heads && Thread() % kParts == 0) take(head, sum);
  __syncthreads();
}

// Stores each head's log mass of the fixed keys.
template <typename T>
__device__ void MeasureFixedKeys(const SampledQuery& query, float* log_masses) {
  using Exact = ExactLogits<T>;
  const int count = query.stripes.fixed();
  for (int member = 0; member < query.group; member += Exact::kHeads) {
    const auto part = [&](int n, LogSum* masses) {
      LogSum own[2];
#pragma unroll 1
      for (int first = n * Exact::kKeys; first < count; first += kParts * Exact::kKeys) {
        float logits[4];
        const auto key = [&](int row) { return query.FixedKey(min(first + row, count - 1)); };
        Exact(query, key).Compute(member, logits);
        for (int i = 0; i < 4; ++i) {
          if (first + Exact::Row(i / 2) < count) own[i % 2].Add(logits[i]);
        }
      }
      for (int i = 0; i < 2; ++i) {
        const LogSum all = own[i].template OverLanes<4>();
        if (Lane() < 4) masses[Exact::Column(i)] = all;
      }
    };
    SumParts(min(Exact::kHeads, query.group - member), part,
             [&](int head, LogSum sum) { log_masses[member + head] = sum.value(); });
  }
}

// Turns those masses into log Z.
template <int kSteps>
__device__ void Survey(const SampledQuery& query, const StripePass<kSteps>& pass,
                       const Quartet* quartets, float* log_totals) {
  for (int member = 0; member < query.group; member += 4) {
    const auto part = [&](int n, LogSum* masses) {
      LogSum own;
#pragma unroll 1
      for (int i = n; i < pass.chunks(); i += kParts) {
        LaneQuery<kSteps> head;
        head.Load(quartets[member / 4], query.pool.geometry.head_dim);
        const LaneChunk<kSteps> chunk = pass[i];
        float logits[kLaneKeys];
        chunk.Estimate(head, logits);
        LogSum mass;
#pragma unroll
        for (int nth = 0; nth < kLaneKeys; ++nth) {
          if (!chunk.candidates.contains(chunk.position(nth))) logits[nth] = -kInfinity;
          mass.largest = fmaxf(mass.largest, logits[nth]);
        }
#pragma unroll
        for (const float logit : logits) mass.sum += Exp(logit - mass.largest);
        own = own + mass;
      }
      own = own.OverLanes<4>();
      if (Lane() < 4) masses[Lane()] = own;
    };
    SumParts(min(4, query.group - member), part, [&](int head, LogSum sum) {
      float& total = log_totals[member + head];
      total = LogTotal(total, sum.largest, sum.sum, query.stripes.count);
    });
  }
}

// Each of four neighbouring lanes has four values. It gets the sum of those with its own number.
__device__ float SumAcrossQuad(const float* x) {
  const auto trade = [](int bit, float low, float high) {
    const bool upper = (Lane() & bit) != 0;
    return (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, bit);
  };
  const float first = trade(1, x[0], x[1]);
  const float second = trade(1, x[2], x[3]);
  return trade(2, first, second);
}

// The priority of every fourth of the lane's keys, from `lane % 4` on. It is 0 for any that is no
// candidate.
template <int kSteps>
__device__ void Prioritize(const SampledQuery& query, const LaneChunk<kSteps>& chunk,
                           const Quartet* quartets, const float* log_totals,
                           float (&priorities)[kLaneKeys / 4]) {
  float shares[kLaneKeys] = {};
#pragma unroll 1
  for (int first = 0; first < query.group; first += 4) {
    LaneQuery<kSteps> head;
    head.Load(quartets[first / 4], query.pool.geometry.head_dim);
    float logits[kLaneKeys];
    chunk.Estimate(head, logits);
    const int member = first + Lane() % 4;
    const float most = member < query.group ? 1 : 0;
    const float total = log_totals[min(member, query.group - 1)];
    // NaN counts for all that it can, so that such a key is read.
#pragma unroll
    for (int nth = 0; nth < kLaneKeys; ++nth) shares[nth] += fminf(most, Exp(logits[nth] - total));
  }
#pragma unroll
  for (int i = 0; i < kLaneKeys / 4; ++i) {
    const int position = chunk.position(4 * i + Lane() % 4);
    const float share = fmaxf(SumAcrossQuad(shares + 4 * i), kLeastShare);
    priorities[i] =
        chunk.candidates.contains(position) ? __fdividef(share, query.lots[position]) : 0;
    if (!query.attends && priorities[i] > 0) query.priority(position) = priorities[i];
  }
}

template <int kSteps>
__global__ void __launch_bounds__(32 * DrawShape::kMaxWarps)
    DrawKernel(const __grid_constant__ Round round) {
  extern __shared__ __align__(16) uint64_t pile[];
  __shared__ BestRanks::Memory memory;
  __shared__ float log_totals[kMaxQueryHeads];
  const PagedBatch& batch = round.batch;
  const int token = TokenOfBlock(round);
  if (token >= batch.work().scored) return PassOnPrevious();
  const QueryRun& run = WarpFind::Run(batch, &Work::scored, token);
  if (!run.sampled()) return PassOnPrevious();
  const SampledQuery query(batch, run, token, static_cast<int>(blockIdx.y));
  const auto stripe = static_cast<int>(blockIdx.x);
  if (stripe >= query.stripes.count) return PassOnPrevious();

  const int warps = Threads() / 32;
  const StripePass<kSteps> survey(query, stripe, Stripes::kSurveyStep);
  const StripePass<kSteps> pass(query, stripe, 1);
  for (int chunk = Warp(); chunk < survey.chunks(); chunk += warps) survey.Prefetch(chunk);
  pass.Prefetch(Warp());
  BestRanks best(memory, pile, query.stripes.drawn);
  FollowPrevious();

  query.NoteFixedKeys(stripe * Threads() + Thread(), query.stripes.count * Threads());
  WithType(batch.geometry().dtype, [&]<typename T>(T) { MeasureFixedKeys<T>(query, log_totals); });
  const Quartet* quartets = Notes(round, token).quartets(query.kv_head);
  Survey(query, survey, quartets, log_totals);
#pragma unroll 1
  for (int i = Warp(); i - Warp() < pass.chunks(); i += warps) {
    pass.Prefetch(i + warps);
    const LaneChunk<kSteps> chunk = pass[i];
    float priorities[BestRanks::kOffered] = {};
    if (i < pass.chunks()) Prioritize(query, chunk, quartets, log_totals, priorities);
    best.Offer(priorities, [&](int nth) { return chunk.position(4 * nth + Lane() % 4); });
  }
  if (!query.attends) return;

  const int first_entry = stripe * query.stripes.drawn;
  const float bar =
      best.Finish([&](int nth, int position) { query.SetEntry(first_entry + nth, position); });
  for (int nth = query.stripes.Keys(stripe) + Thread(); nth < query.stripes.drawn;
       nth += Threads()) {
    query.SetEntry(first_entry + nth, -1);
  }
  for (int member = Thread(); member < query.group; member += Threads()) {
    query.bars(stripe)[member] = {log_totals[member] + logf(bar),
                                  kNoise * quartets[member / 4].heads[member % 4].loudness};
  }
}

}  // namespace

void Draw(const Round& round, const DrawShape& shape, Stream stream) {
  const Geometry& g = round.batch.geometry();
  const dim3 blocks(shape.stripes, g.kv_heads, round.scratch.tokens.size());
  Launch(g.head_dim <= 128   ? DrawKernel<1>
         : g.head_dim <= 256 ? DrawKernel<2>
                             : DrawKernel<kMaxSignSteps>,
         {blocks, 32 * shape.warps, shape.shared_bytes()}, stream, round);
}

}  // namespace winnow::cuda
