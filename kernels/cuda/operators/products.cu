// The two products over a pattern. Each is the other's gradient.
#include "kernels/cuda/operators/team.cuh"

namespace winnow::cuda {
namespace {

constexpr int kMostRows = 1024;  // Of a block.

template <typename T, bool kWhole>
__global__ void __launch_bounds__(kMaxTeamThreads, 1) Sddmm(const SddmmParams p, int run) {
  const auto ahead = [&](int64_t index, Row /*row*/) {
    PrefetchToL2(static_cast<const T*>(p.a) + index * p.dim + Member() * p.dim / kTeam);
  };
  ForEachRow(p.rows, run, p.pattern, ahead, [&](int64_t index, Row row, int longest, bool /*own*/) {
    const T* a = static_cast<const T*>(p.a) + index * p.dim;
    int next = ColumnAt(p.pattern, row, Member());
    for (int i = Member(); i - Member() < longest; i += kTeam) {
      const Columns columns(next);
      next = ColumnAt(p.pattern, row, i + kTeam);
      const Wide<T> product = Dots<T, kWhole>(a, static_cast<const T*>(p.b), p.dim, columns);
      if (i < row.count) Store(p.products, p.pattern.entry(row, i), product);
    }
  });
}

template <typename T, bool kWhole>
__global__ void __launch_bounds__(kMaxTeamThreads, 1) Spmm(const SpmmParams p, int run) {
  using P = Piece<T, kWhole>;
  constexpr int kChannels = kTeam * P::kSize;
  const auto ahead = [&](int64_t /*index*/, Row row) {
    const int i = min(8 * Member(), row.count - 1);
    if (p.pattern.entries != nullptr) return PrefetchToL2(p.pattern.entries + row.first_slot + i);
    if (p.weights.data == nullptr) return;
    PrefetchToL2(static_cast<std::byte*>(p.weights.data) +
                 int64_t{row.first_entry + i} * SizeOf(p.weights.dtype));
  };
  for (int first = blockIdx.y * kChannels; first < p.dim; first += gridDim.y * kChannels) {
    const int channel = first + Member() * P::kSize;
    ForEachRow(p.rows, run, p.pattern, ahead, [&](int64_t index, Row row, int longest, bool own) {
      const auto weight_at = [&](int i) -> Wide<T> {
        if (i >= row.count) return 0;
        return p.weights.data == nullptr ? 1 : Load<Wide<T>>(p.weights, p.pattern.entry(row, i));
      };
      typename P::Sums sums = {};
      int next_column = ColumnAt(p.pattern, row, Member());
      Wide<T> next_weight = weight_at(Member());
      for (int i = Member(); i - Member() < longest; i += kTeam) {
        const Columns columns(next_column);
        const Wide<T> weight = next_weight;
        next_column = ColumnAt(p.pattern, row, i + kTeam);
        next_weight = weight_at(i + kTeam);
        AddWeighted<T, kWhole>(weight, static_cast<const T*>(p.x), channel, p.dim, columns, sums);
      }
      if (p.factors != nullptr && row.count > 0) {
        const auto factor = static_cast<Wide<T>>(static_cast<const T*>(p.factors)[index]);
        for (Wide<T>& sum : sums) sum *= factor;
      }
      if (own && channel < p.dim) P::Store(static_cast<T*>(p.y) + index * p.dim + channel, sums);
    });
  }
}

}  // namespace

void Run(const SddmmParams& params, const Target& on) {
  const TeamGrid grid(params.rows, kMostRows, 1, on.limits);
  ForPieceType(params.dtype, params.dim, [&]<typename T, bool kWhole>() {
    Sddmm<T, kWhole><<<grid.blocks, grid.threads, 0, on.stream>>>(params, grid.run);
  });
}

void Run(const SpmmParams& params, const Target& on) {
  ForPieceType(params.dtype, params.dim, [&]<typename T, bool kWhole>() {
    const int passes = CeilDiv(params.dim, kTeam * Piece<T, kWhole>::kSize);
    const TeamGrid grid(params.rows, kMostRows, passes, on.limits);
    Spmm<T, kWhole><<<grid.blocks, grid.threads, 0, on.stream>>>(params, grid.run);
  });
}

}  // namespace winnow::cuda
