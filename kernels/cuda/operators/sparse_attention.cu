// Attention over a pattern in one pass, with a running softmax.
#include "kernels/cuda/operators/team.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 512;

// Whether the output of the block's rows is. All its threads must ask.
template <typename T>
__device__ bool OutputIsFinite(const SparseAttentionParams& p, int run) {
  const int64_t first = p.rows.begin + int64_t{blockIdx.x} * run;
  const int row_pieces = p.value_dim / Piece<T>::kSize;
  const int64_t count = min(int64_t{run}, p.rows.end - first) * row_pieces;
  const auto* y = static_cast<const uint4*>(p.y) + first * row_pieces;
  bool finite = true;
#pragma unroll 4
  for (int64_t i = Thread(); i < count; i += Threads()) {
    const auto piece = Piece<T>::At(y + i);
    for (int c = 0; c < Piece<T>::kSize; ++c) finite &= isfinite(piece[c]);
  }
  return __syncthreads_and(finite) != 0;
}

// A team sums kPasses lines of 128 bytes of the output. Wider values take several blocks.
template <typename T, int kPasses>
__global__ void __launch_bounds__(kThreads, 1)
    Attend(const SparseAttentionParams p, int run, bool mends) {
  if (mends && OutputIsFinite<T>(p, run)) return;
  using P = Piece<T>;
  using Real = Wide<T>;
  const auto channel = [](int pass) {
    return static_cast<int>(((blockIdx.y * kPasses + pass) * kTeam + Member()) * P::kSize);
  };
  ForEachRow(p.rows, run, p.pattern, [&](int index, Row row, int longest, bool own) {
    const T* q = static_cast<const T*>(p.q) + int64_t{index} * p.dim;
    const Masks::OfRow masks = p.masks.of(index);
    typename P::Sums sums[kPasses] = {};
    Real largest = std::numeric_limits<Real>::lowest();
    Real total = 0;  // Of the member's own pairs.

    int next = ColumnAt(p.pattern, row, Member());
    for (int i = Member(); i - Member() < longest; i += kTeam) {
      const Columns columns(next);
      const bool kept = i < row.count && masks.keeps(next);
      next = ColumnAt(p.pattern, row, i + kTeam);
      const Real product = Dots<T, true>(q, static_cast<const T*>(p.k), p.dim, columns);
      const Real logit = kept ? product * static_cast<Real>(p.scale) : -kInfinity;

      const Real top = fmax(largest, LaneMax<1, kTeam>(logit));
      const Real decay = Exp(largest - top);
      const Real weight = Exp(logit - top);
      largest = top;
      total = total * decay + weight;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        for (Real& sum : sums[pass]) sum *= decay;
        AddWeighted<T, true>(weight, static_cast<const T*>(p.v), channel(pass), p.value_dim,
                             columns, sums[pass]);
      }
    }

    total = LaneSum<1, kTeam>(total);
    const Real factor = total == 0 ? 0 : 1 / total;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      for (Real& sum : sums[pass]) sum *= factor;
      if (!own || channel(pass) >= p.value_dim) break;
      P::Store(static_cast<T*>(p.y) + int64_t{index} * p.value_dim + channel(pass), sums[pass]);
    }
  });
}

}  // namespace

void Run(const SparseAttentionParams& params, const Target& on) {
  // Tensor cores multiply a neighbour's values or masked ones by zero, and 0 * NaN is NaN. So the
  // rows that come out of them spoilt are done again.
  const bool tiled = RunInTiles(params, on);
  if (tiled && params.masks.padding == nullptr && params.masks.pairs == nullptr) return;
  const bool mends = tiled || RunInWindow(params, on);
  const int passes = CeilDiv(params.value_dim * SizeOf(params.dtype), 16 * kTeam);
  const TeamGrid grid(params.rows, kThreads / kTeam, CeilDiv(passes, 2), on.limits);
  ForFloatType(params.dtype, [&]<typename T>(T) {
    const auto kernel = passes == 1 ? Attend<T, 1> : Attend<T, 2>;
    kernel<<<grid.blocks, grid.threads, 0, on.stream>>>(params, grid.run, mends);
  });
}

}  // namespace winnow::cuda
