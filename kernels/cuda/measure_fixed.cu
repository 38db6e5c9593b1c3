// Measures the mass of the tokens that are always read, a block per quartet of heads.
//
// Only selection needs it, so it runs beside scoring, in what room that leaves.
#include "kernels/cuda/octet.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/scoring.cuh"

namespace winnow::cuda {
namespace {

constexpr int kWarps = 4;

// The keys in view that lie outside the candidates.
class FixedKeys {
 public:
  __device__ FixedKeys(const Geometry& g, const Query& query, int kv_head)
      : g_(g), pages_(query.pages), kv_head_(kv_head) {
    const Range view = query.view;
    const Range candidates = query.scoring.candidates;
    leading_ = {view.begin, max(view.begin, min(candidates.begin * g.block_size, view.end))};
    trailing_ = {min(view.end, max(leading_.end, candidates.end * g.block_size)), view.end};
  }

  __device__ int size() const { return leading_.size() + trailing_.size(); }
  __device__ StoredRow operator[](int i) const {
    const int token =
        i + (i < leading_.size() ? leading_.begin : trailing_.begin - leading_.size());
    return g_.key(g_.block(pages_, kv_head_, token), token);
  }

 private:
  const Geometry& g_;
  const Address* pages_;
  int kv_head_;
  Range leading_;
  Range trailing_;
};

// This warp's part of their mass, for head `lane % 4`. Eight lanes share a key.
template <typename Element>
__device__ LogSum Measure(const Geometry& g, const Query& query, const FixedKeys& fixed,
                          const float (&q)[4][kMaxHeadDim]) {
  constexpr int kKeysAbreast = 4 * kWarps;
  constexpr int kRounds = 3;
  const int count = fixed.size();
  LogSum mass;
  for (int first = 0; first < count; first += kRounds * kKeysAbreast) {
    const auto nth = [&](int round) { return first + round * kKeysAbreast + Thread() / 8; };
    StoredRow keys[kRounds];
    for (int round = 0; round < kRounds; ++round) keys[round] = fixed[min(nth(round), count - 1)];
    float products[kRounds][4] = {};
#pragma unroll 1
    for (int octet = Lane() % 8; octet < g.head_dim / 8; octet += 8) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        float k[8];
        Octet<Element>::At(keys[round], octet).Widen(k);
        for (int head = 0; head < 4; ++head) {
          for (int c = 0; c < 8; ++c) products[round][head] += q[head][8 * octet + c] * k[c];
        }
      }
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      float own = 0;
      for (int head = 0; head < 4; ++head) {
        const float product = LaneSum<1, 8>(products[round][head]);
        if (head == Lane() % 4) own = product;
      }
      if (nth(round) < count) mass.Add(SoftCap(query.scale * own, query.soft_cap));
    }
  }
  return mass.OverLanes<8>();
}

template <typename Element>
__global__ void __launch_bounds__(32 * kWarps, 8)
    MeasureKernel(const __grid_constant__ Queries queries) {
  __shared__ __align__(16) float q[4][kMaxHeadDim];
  __shared__ float masses[kWarps][4];
  ReleaseNext();
  const Geometry& g = queries.geometry;
  const Query& query = queries.data[blockIdx.z];
  const int kv_head = static_cast<int>(blockIdx.y);
  const FixedKeys fixed(g, query, kv_head);
  if (Thread() < fixed.size()) {
    const std::byte* key = fixed[Thread()].data;
    for (int i = 0; i < g.stored_bytes(g.head_dim); i += 128) PrefetchToL2(key + i);
  }
  WidenRow(query.q, g, QuartetHead(queries, Warp()), q[Warp()]);
  __syncthreads();
  const float mass = Measure<Element>(g, query, fixed, q).value();
  if (Lane() < 4) masses[Warp()][Lane()] = mass;
  __syncthreads();

  if (Warp() > 0) return;
  const LogSum always =
      LogSum::Of(masses[Lane() / 4 % kWarps][Lane() % 4]).OverLanes<4, 4 * kWarps>();
  Quartet& quartet = Notes(queries, query.scoring).quartets(kv_head)[blockIdx.x];
  if (Lane() < 4) quartet.heads[Lane()].always = always.value();
  PassOnPrevious();
}

}  // namespace

void MeasureFixed(const Queries& queries, Stream stream) {
  ForStoredType(queries.geometry, [&]<typename Element>(Element) {
    Launch(MeasureKernel<Element>, {QuartetGrid(queries), 32 * kWarps}, stream, queries);
  });
}

}  // namespace winnow::cuda
