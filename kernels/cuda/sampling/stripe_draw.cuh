// The draw from a stripe, by a block of threads. See docs/selection.md.
#pragma once

#include "kernels/cuda/sampling/drawn_keys.cuh"
#include "kernels/cuda/sampling/head_totals.cuh"

namespace winnow::cuda {

// What a block that draws has in shared memory, beside its warps' stages.
template <int kMostHeads>
struct DrawMemory {
  BestRanks::Memory ranks;
  SharedFetch fetches[DrawShape::kMaxWarps][DrawShape::kMaxStages];
  float log_totals[kMostHeads];

  // By each warp, given where all their stages lie.
  __device__ WarpStages OpenStages(std::byte* memory, int warp_bytes) {
    const int warp = UniformWarp();
    const WarpStages stages = {warp, memory + warp * warp_bytes, fetches[warp]};
    stages.Open();
    return stages;
  }
};

// kSteps steps of 128 bits cover a key.
template <int kSteps>
class StripeDraw {
 public:
  // It asks for the first sketches, and needs nothing of the previous kernel.
  template <int kMostHeads>
  __device__ StripeDraw(const SampledQuery& query, const Stripe& stripe, const Quartet* quartets,
                        DrawMemory<kMostHeads>& memory, WarpStages& stages)
      : query_(query),
        quartets_(quartets),
        memory_(memory.ranks),
        log_totals_(memory.log_totals),
        passes_(query, stripe, stages) {}

  // It fills the memory's totals and best ranks. `fixed_mass` is as in EstimateTotals().
  template <typename FixedMass>
  __device__ void Draw(const FixedMass& fixed_mass) {
    BestRanks ranks(memory_, query_.stripes.drawn);
    EstimateTotals(query_, quartets_, fixed_mass, passes_, log_totals_);
    LaneQuery<kSteps> heads;
    heads.Load(quartets_[0], query_.pool.geometry.head_dim);
    // In each *turn*, every warp takes a chunk.
    const int warps = Threads() / 32;
#pragma unroll 1
    for (int turn = 0, left = passes_.chunks(false); left > 0; ++turn, left -= warps) {
      float priorities[BestRanks::kOffered] = {};
      int first_key = 0;
      if (passes_.warp() < left) first_key = Prioritize(heads, priorities);
      // The floor rises with the log of the keys seen.
      const bool raises_floor = turn == 0 || ((turn & (turn + 1)) == 0 && left > warps);
      ranks.Offer(priorities, [&](int nth) { return OwnKey(first_key, nth); }, raises_floor);
    }
    ranks.Sort();
  }

 private:
  // Four lanes have the same 32 keys, for a head each. Their sums are dealt to them in fours.
  __device__ static int OwnKey(int first, int nth) { return first + nth / 4 * 16 + nth % 4; }

  // Those of the lane's own keys in a chunk, or 0 for any that is no candidate. It returns where
  // the first of them stands. `heads` is the first quartet, before and after.
  __device__ int Prioritize(LaneQuery<kSteps>& heads, float (&priorities)[BestRanks::kOffered]) {
    const LaneChunk<kSteps> chunk = passes_.Take();
    float shares[2][4] = {};
#pragma unroll 1
    for (int first = 0; first == 0 || first < query_.heads_per_kv; first += 4) {
      const int member = first + Lane() % 4;
      // NaN counts for all that it can, so that such a key is read.
      const float most = member < query_.heads_per_kv ? 1 : 0;
      float four[4];
      chunk.Estimate(heads, log_totals_[min(member, query_.heads_per_kv - 1)],
                     [&](int nth, float x) {
                       four[nth % 4] = fminf(most, Exp2(x));
                       if (nth % 4 == 3) AddQuadSums(four, nth / 4 % 4, shares[nth / 16]);
                     });
      if (query_.heads_per_kv <= 4) break;
      heads.Load(quartets_[first + 4 < query_.heads_per_kv ? first / 4 + 1 : 0],
                 query_.pool.geometry.head_dim);
    }
    passes_.Release();
    for (int i = 0; i < BestRanks::kOffered; ++i) priorities[i] = shares[i / 4][i % 4];
    const int first_key = chunk.position(Lane() % 4 * 4);
    const auto position = [&](int nth) { return OwnKey(first_key, nth); };
    SharesToPriorities(query_, chunk.all_candidates(), chunk.candidates, position, priorities);
    return first_key;
  }

  const SampledQuery& query_;
  const Quartet* quartets_;
  BestRanks::Memory& memory_;
  float* log_totals_;
  StripePasses<kSteps> passes_;
};

}  // namespace winnow::cuda
