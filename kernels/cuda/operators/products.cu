// The two products over a pattern. Each is the other's gradient.
#include "kernels/cuda/operators/team.cuh"

namespace winnow::cuda {
namespace {

constexpr int kMostRows = 1024;  // Of a block.

template <typename T, bool kWhole>
__global__ void __launch_bounds__(kMaxTeamThreads, 1) Sddmm(const SddmmParams p, int run) {
  ForEachRow(p.rows, run, p.pattern, [&](int64_t index, Row row, int longest, bool /*own*/) {
    const T* a = static_cast<const T*>(p.a) + (p.one_a ? 0 : index * p.dim);
    int next = ColumnAt(p.pattern, row, Member());
    for (int i = Member(); i - Member() < longest; i += kTeam) {
      const Columns columns(next);
      next = ColumnAt(p.pattern, row, i + kTeam);
      const Wide<T> product = Dots<T, kWhole>(a, static_cast<const T*>(p.b), p.dim, columns);
      if (i < row.count) Store(p.products, p.pattern.entry(row, i), product);
    }
  });
}

// For rows of one line, and picks in multiples of 32. With so little to read for each pair, the
// rest counts: a member takes four pairs in one access, and loads a row ahead.
template <typename T>
__global__ void __launch_bounds__(kMaxTeamThreads, 1) ShortSddmm(const SddmmParams p, int run) {
  struct alignas(4 * sizeof(T)) Four {
    T values[4];
  };
  constexpr int kDim = kTeam * Piece<T>::kSize;
  const int first = static_cast<int>(p.rows.begin) + blockIdx.x * run;
  const int size = min(run, static_cast<int>(p.rows.end) - first);
  const int teams = Threads() / kTeam;
  const int channel = Member() * Piece<T>::kSize;
  const int at = 32 * blockIdx.y + 4 * Member();
  const auto row_at = [&](int i) { return i < size ? p.pattern.rows[first + i] : Row{}; };
  const auto columns_of = [&](Row row) {
    return *reinterpret_cast<const uint4*>(p.pattern.columns + row.first_slot + at);
  };
  const auto piece_at = [&](int i) {
    return Piece<T>::At(static_cast<const T*>(p.a) + int64_t{first + min(i, size - 1)} * kDim +
                        channel);
  };

  int i = Thread() / kTeam;
  Row row = row_at(i);
  Row next = row_at(i + teams);
  uint4 columns = columns_of(row);
  for (Piece<T> own = piece_at(i); i - Lane() / kTeam < size; i += teams) {
    const uint4 next_columns = columns_of(next);
    const Piece<T> next_own = piece_at(i + teams);
    const Row after = row_at(i + 2 * teams);
    Four products;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      Wide<T> sums[kTeam] = {};
      AddProducts(own, static_cast<const T*>(p.b) + channel, kDim, Columns(Word(columns, j)), sums);
      products.values[j] = static_cast<T>(OwnTotal(sums));
    }
    if (row.count > 0) static_cast<Four*>(p.products.data)[(row.first_entry + at) / 4] = products;
    row = next, next = after, columns = next_columns, own = next_own;
  }
}

template <typename T, bool kWhole>
__global__ void __launch_bounds__(kMaxTeamThreads, 1) Spmm(const SpmmParams p, int run) {
  using P = Piece<T, kWhole>;
  constexpr int kChannels = kTeam * P::kSize;
  for (int first = blockIdx.y * kChannels; first < p.dim; first += gridDim.y * kChannels) {
    const int channel = first + Member() * P::kSize;
    ForEachRow(p.rows, run, p.pattern, [&](int64_t index, Row row, int longest, bool own) {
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
      if (p.factors.data != nullptr && row.count > 0) {
        const auto factor = Load<Wide<T>>(p.factors, index);
        for (Wide<T>& sum : sums) sum *= factor;
      }
      if (!own || channel >= p.dim) return;
      const int64_t at = index * p.dim + channel;
      if (p.y.dtype == p.dtype) return P::Store(static_cast<T*>(p.y.data) + at, sums);
#pragma unroll
      for (int c = 0; c < P::kSize; ++c) Store(p.y, at + c, sums[c]);
    });
  }
}

}  // namespace

void Run(const SddmmParams& params, const Target& on) {
  const int groups = params.picks % 32 == 0 ? params.picks / 32 : 0;
  if (groups > 0 && groups <= TeamGrid::kMostColumns &&
      params.dim * SizeOf(params.dtype) == 16 * kTeam && params.products.dtype == params.dtype &&
      params.dtype != DType::kFloat64) {
    const TeamGrid grid(params.rows, kMostRows, groups, on.limits);
    return ForCacheType(params.dtype, [&]<typename T>(T) {
      ShortSddmm<T><<<grid.blocks, grid.threads, 0, on.stream>>>(params, grid.run);
    });
  }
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
