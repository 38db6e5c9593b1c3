// Measures the mass of the tokens that are always read, a block per quartet of heads.
//
// Only selection needs it, so it runs beside scoring, in what room that leaves.
#include "kernels/cuda/primitives/octet.cuh"
#include "kernels/cuda/primitives/overlap.cuh"
#include "kernels/cuda/selection/scoring.cuh"

namespace winnow::cuda {
namespace {

constexpr int kWarps = 4;

// The keys in view that lie outside the candidates.
class FixedKeys {
 public:
  __device__ FixedKeys(const PagePool& pool, const ScoredQuery& query, int kv_head)
      : pool_(pool), tables_(query.tables), kv_head_(kv_head) {
    const Geometry& g = pool.geometry;
    const Range view = query.view;
    const Range candidates = query.candidates;
    leading_ = {view.begin, max(view.begin, min(candidates.begin * g.block_size, view.end))};
    trailing_ = {min(view.end, max(leading_.end, candidates.end * g.block_size)), view.end};
  }

  __device__ int size() const { return leading_.size() + trailing_.size(); }
  __device__ StoredRow operator[](int i) const {
    const int token =
        i + (i < leading_.size() ? leading_.begin : trailing_.begin - leading_.size());
    return pool_.Token(tables_, kv_head_, token).key;
  }

 private:
  const PagePool& pool_;
  PageTables tables_;
  int kv_head_;
  Range leading_;
  Range trailing_;
};

// This warp's part of their mass, for head `lane % 4`. Eight lanes share a key.
template <typename Element>
__device__ LogSum Measure(const Geometry& g, const ScoredQuery& query, const FixedKeys& fixed,
                          const float (&q)[4][kMaxHeadDim]) {
  constexpr int kKeysAbreast = 4 * kWarps;
  constexpr int kTurns = 3;
  const int count = fixed.size();
  LogSum mass;
  for (int first = 0; first < count; first += kTurns * kKeysAbreast) {
    const auto nth = [&](int turn) { return first + turn * kKeysAbreast + Thread() / 8; };
    StoredRow keys[kTurns];
    for (int turn = 0; turn < kTurns; ++turn) keys[turn] = fixed[min(nth(turn), count - 1)];
    float products[kTurns][4] = {};
#pragma unroll 1
    for (int octet = Lane() % 8; octet < g.head_dim / 8; octet += 8) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        float k[8];
        Octet<Element>::At(keys[turn], octet).Widen(k);
        for (int head = 0; head < 4; ++head) {
          for (int c = 0; c < 8; ++c) products[turn][head] += q[head][8 * octet + c] * k[c];
        }
      }
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      float own = 0;
      for (int head = 0; head < 4; ++head) {
        const float product = LaneSum<1, 8>(products[turn][head]);
        if (head == Lane() % 4) own = product;
      }
      if (nth(turn) < count) mass.Add(SoftCap(query.scale * own, query.soft_cap));
    }
  }
  return mass.OverLanes<8>();
}

template <typename Element>
__global__ void __launch_bounds__(32 * kWarps, 8)
    MeasureKernel(const __grid_constant__ Round round) {
  __shared__ __align__(16) float q[4][kMaxHeadDim];
  __shared__ float masses[kWarps][4];
  ReleaseNext();
  if (TokenOfBlock(round) >= round.batch.work().scored) return PassOnPrevious();
  const Geometry& g = round.batch.geometry();
  const TokenRecord record(round, TokenOfBlock(round));
  const ScoredQuery& query = record.query();
  if (query.blocks.size() == 0) return PassOnPrevious();
  const int kv_head = static_cast<int>(blockIdx.y);
  const FixedKeys fixed(round.batch.pool, query, kv_head);
  if (Thread() < fixed.size()) {
    const std::byte* key = fixed[Thread()].data;
    for (int i = 0; i < g.stored_bytes(g.head_dim); i += 128) PrefetchToL2(key + i);
  }
  const auto nth = static_cast<int>(blockIdx.x);
  WidenRow(query.q_of(QuartetHead(round.batch.tiling.heads_per_kv, kv_head, nth, Warp())), g,
           q[Warp()]);
  __syncthreads();
  const float mass = Measure<Element>(g, query, fixed, q).value();
  if (Lane() < 4) masses[Warp()][Lane()] = mass;
  __syncthreads();

  if (Warp() > 0) return;
  const LogSum always =
      LogSum::Of(masses[Lane() / 4 % kWarps][Lane() % 4]).OverLanes<4, 4 * kWarps>();
  Quartet& quartet = record.quartets(kv_head)[nth];
  if (Lane() < 4) quartet.heads[Lane()].always = always.value();
  PassOnPrevious();
}

}  // namespace

void MeasureFixed(const Round& round, Stream stream) {
  const dim3 blocks(CeilDiv(round.batch.tiling.heads_per_kv, 4), round.batch.geometry().kv_heads,
                    round.scratch.tokens.size());
  ForStoredType(round.batch.geometry(), [&]<typename Element>(Element) {
    Launch(MeasureKernel<Element>, {blocks, 32 * kWarps}, stream, round);
  });
}

}  // namespace winnow::cuda
