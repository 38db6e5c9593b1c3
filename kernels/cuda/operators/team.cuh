// A team of 8 lanes takes a row of a pattern, 8 pairs at a time. Each member looks up one pair, and
// then the team reads each pair's row together: 128 bytes, which is a line of the L1 cache.
#pragma once

#include "kernels/cuda/operators/piece.cuh"
#include "kernels/cuda/operators/run.h"

namespace winnow::cuda {

inline constexpr int kTeam = 8;
inline constexpr int kMaxTeamThreads = 1024;

__device__ inline int Member() { return Thread() % kTeam; }

template <typename T>
__device__ T FromMember(T value, int member) {
  return __shfl_sync(kWholeWarp, value, member, kTeam);
}

// Neighbouring rows read the same matrix, so a block takes a run of them, and has a multiprocessor
// and its L1 cache to itself.
struct TeamGrid {
  static constexpr int kMostColumns = 65535;

  TeamGrid(Part rows, int most_rows, int columns_of_blocks, const DeviceLimits& limits)
      : run(static_cast<int>(std::min<int64_t>(
            RoundUp(CeilDiv(rows.size(), limits.multiprocessors), 32 / kTeam), most_rows))),
        blocks(CeilDiv(rows.size(), run), std::min(columns_of_blocks, kMostColumns)),
        threads(std::min(run * kTeam, kMaxTeamThreads)) {}

  int run;
  dim3 blocks;
  int threads;
};

// Calls `body(index, row, longest, own)` for each of the team's rows. A warp's teams stay in step,
// so `longest` is their longest row, and a team with none left repeats an index without owning it.
template <typename Body>
__device__ void ForEachRow(Part rows, int run, const Pattern& pattern, const Body& body) {
  const int first = static_cast<int>(rows.begin + int64_t{blockIdx.x} * run);
  const int size = static_cast<int>(min(int64_t{run}, rows.end - first));
  const auto row_at = [&](int i) { return i < size ? pattern.rows[first + i] : Row{}; };
  const int teams = Threads() / kTeam;
  Row next = row_at(Thread() / kTeam);
  for (int i = Thread() / kTeam; i - Lane() / kTeam < size; i += teams) {
    const Row row = next;
    next = row_at(i + teams);
    body(first + min(i, size - 1), row, __reduce_max_sync(kWholeWarp, row.count), i < size);
  }
}

// The column of the member's pair. Past the row's end it is 0, which is safe to read.
__device__ inline int ColumnAt(const Pattern& pattern, Row row, int i) {
  return i < row.count ? pattern.column(row, i) : 0;
}

// The columns of the team's 8 pairs.
struct Columns {
  __device__ explicit Columns(int own) {
#pragma unroll
    for (int j = 0; j < kTeam; ++j) all[j] = FromMember(own, j);
  }

  // From the same channel of each one's row.
  template <typename T, bool kWhole>
  __device__ void Gather(const T* channel, int dim, Piece<T, kWhole> (&pieces)[kTeam]) const {
    const unsigned row_bytes = dim * sizeof(T);
#pragma unroll
    for (int j = 0; j < kTeam; ++j) {
      pieces[j] = Piece<T, kWhole>::At(reinterpret_cast<const std::byte*>(channel) +
                                       uint64_t{all[j]} * row_bytes);
    }
  }

  unsigned all[kTeam];
};

// sums[j] += own . the piece of the j-th column's row that starts at `channel`.
template <typename T, bool kWhole>
__device__ void AddProducts(Piece<T, kWhole> own, const T* channel, int dim, const Columns& columns,
                            Wide<T> (&sums)[kTeam]) {
  Piece<T, kWhole> others[kTeam];
  columns.Gather(channel, dim, others);
#pragma unroll
  for (int j = 0; j < kTeam; ++j) {
#pragma unroll
    for (int c = 0; c < Piece<T, kWhole>::kSize; ++c) sums[j] += own[c] * others[j][c];
  }
}

// Gives member j the team's total of sums[j]. Members trade halves, until each is left with one.
template <typename Real>
__device__ Real OwnTotal(Real (&sums)[kTeam]) {
#pragma unroll
  for (int half = kTeam / 2; half > 0; half /= 2) {
    const bool upper = (Member() & half) != 0;
#pragma unroll
    for (int j = 0; j < half; ++j) {
      const Real given = upper ? sums[j] : sums[j + half];
      sums[j] = (upper ? sums[j + half] : sums[j]) + __shfl_xor_sync(kWholeWarp, given, half);
    }
  }
  return sums[0];
}

// Gives each member a . b[its column].
template <typename T, bool kWhole>
__device__ Wide<T> Dots(const T* a, const T* b, int dim, const Columns& columns) {
  using P = Piece<T, kWhole>;
  Wide<T> sums[kTeam] = {};
#pragma unroll 1
  for (int channel = Member() * P::kSize; channel < dim; channel += kTeam * P::kSize) {
    AddProducts(P::At(a + channel), b + channel, dim, columns, sums);
  }
  return OwnTotal(sums);
}

// sums += each member's weight * x[its column], from `channel` on. Zero weights add nothing.
template <typename T, bool kWhole>
__device__ void AddWeighted(Wide<T> weight, const T* x, int channel, int dim,
                            const Columns& columns, typename Piece<T, kWhole>::Sums& sums) {
  Piece<T, kWhole> pieces[kTeam];
  columns.Gather(x + (channel < dim ? channel : 0), dim, pieces);
#pragma unroll
  for (int j = 0; j < kTeam; ++j) {
    const Wide<T> factor = FromMember(weight, j);
#pragma unroll
    for (int c = 0; c < Piece<T, kWhole>::kSize; ++c) {
      if (factor != 0) sums[c] += factor * pieces[j][c];
    }
  }
}

}  // namespace winnow::cuda
