// Fills the read lists of the tokens that sample. One kernel measures the fixed keys, once for all
// stripes, since they may be long or lie in host memory. The next draws.
#include "kernels/cuda/primitives/find.cuh"
#include "kernels/cuda/primitives/overlap.cuh"
#include "kernels/cuda/sampling/stripe_draw.cuh"

namespace winnow::cuda {
namespace {

constexpr int kMeasuringWarps = 8;

// The run of the block's token, or null if that does not sample.
__device__ const QueryRun* SampledRun(const Round& round) {
  const int token = TokenOfBlock(round);
  if (token >= round.batch.work().scored) return nullptr;
  const QueryRun& run = WarpFind::Run(round.batch, &Work::scored, token);
  return run.sampled() ? &run : nullptr;
}

__device__ SampledQuery QueryOfBlock(const Round& round, const QueryRun& run) {
  return {round.batch, run, TokenOfBlock(round) - run.before.scored, static_cast<int>(blockIdx.y)};
}

// A block per eight query heads, KV head and token.
template <typename T>
__global__ void __launch_bounds__(32 * kMeasuringWarps)
    FixedMassKernel(const __grid_constant__ Round round) {
  __shared__ SharedArray<PartMasses, 1> memory;
  const QueryRun* run = SampledRun(round);
  if (run == nullptr) return PassOnPrevious();
  const SampledQuery query = QueryOfBlock(round, *run);
  const int first = static_cast<int>(blockIdx.x) * PartMasses::kHeads;
  const int heads = min(PartMasses::kHeads, query.heads_per_kv - first);
  FollowPrevious();
  SumFixedKeys<T>(query, first, UniformWarp(), *memory.data());
  __syncthreads();
  const float mass = memory.data()->Whole(FixedParts(query), heads).value();
  if (!PartMasses::leads(heads)) return;
  const TokenRecord record(round, TokenOfBlock(round));
  record.head(query.kv_head * query.heads_per_kv + first + PartMasses::head()).always = mass;
}

// A block per stripe, KV head and token.
template <int kSteps>
__global__ void __launch_bounds__(32 * DrawShape::MostWarps(128 * kSteps))
    DrawKernel(const __grid_constant__ Round round) {
  extern __shared__ __align__(16) std::byte stages[];
  __shared__ DrawMemory<kMaxQueryHeads> memory;
  static_assert(sizeof memory + (4 << 10) <= DrawShape::kFixedBytes);
  const QueryRun* run = SampledRun(round);
  if (run == nullptr) return PassOnPrevious();
  const SampledQuery query = QueryOfBlock(round, *run);
  const Stripe stripe = query.stripes[static_cast<int>(blockIdx.x)];
  if (stripe.number >= query.stripes.count) return PassOnPrevious();

  const Quartet* quartets = TokenRecord(round, TokenOfBlock(round)).quartets(query.kv_head);
  WarpStages own = memory.OpenStages(stages, DrawShape::WarpBytes(round.batch.geometry()));
  StripeDraw<kSteps> draw(query, stripe, quartets, memory, own);
  FollowPrevious();
  draw.Draw([&](int member) { return quartets[member / 4].heads[member % 4].always; });

  const DrawnKeys drawn = {query, stripe, memory.ranks.best, memory.log_totals, quartets};
  drawn.List([&](int nth) {
    int earlier = 0;
    for (int i = 0; i < drawn.count(); ++i) earlier += drawn.position(i) < drawn.position(nth);
    return earlier;
  });
  if (!query.attends || !drawn.has_bar()) return;
  for (int member = Thread(); member < query.heads_per_kv; member += Threads()) {
    query.bars(stripe.number)[member] = drawn.bar(member);
  }
}

}  // namespace

void Draw(const Round& round, const DrawShape& shape, Stream stream) {
  const Geometry& g = round.batch.geometry();
  const auto blocks = [&](int each) { return dim3(each, g.kv_heads, round.scratch.tokens.size()); };
  ForCacheType(g.dtype, [&]<typename T>(T) {
    const int octets = CeilDiv(round.batch.tiling.heads_per_kv, PartMasses::kHeads);
    Launch(FixedMassKernel<T>, {blocks(octets), 32 * kMeasuringWarps}, stream, round);
  });
  Launch(g.head_dim <= 128   ? DrawKernel<1>
         : g.head_dim <= 256 ? DrawKernel<2>
                             : DrawKernel<kMaxSignSteps>,
         {blocks(shape.stripes), 32 * shape.warps, shape.warps * DrawShape::WarpBytes(g)}, stream,
         round);
}

}  // namespace winnow::cuda
