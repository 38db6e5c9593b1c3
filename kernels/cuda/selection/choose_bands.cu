// Fills the lists of sparse prefill, in two kernels. The first finds each probe's mass in each band
// of keys, and the second chooses. bands.h and query_band.h define the terms.
#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/find.cuh"
#include "kernels/cuda/primitives/octet.cuh"
#include "kernels/cuda/primitives/overlap.cuh"
#include "kernels/cuda/primitives/warpgroup_mma.cuh"
#include "kernels/selection/query_band.h"

namespace winnow::cuda {
namespace {

constexpr int kBlockBands = 32;  // Of keys.
constexpr int kBlockGroups = kBlockBands * kBandTokens / kGroupTokens;
constexpr int kChoosingWarps = 8;

// Long keys leave less room beside the queries, and so pass through the two stages in smaller
// parts.
constexpr int Warpgroups(const Geometry& g) { return g.head_dim <= 256 ? 2 : 1; }
constexpr int StagePanels(const Geometry& g) {
  return 64 < g.head_dim && g.head_dim <= 256 ? 2 : 1;
}

// A column's masses, by band of keys. Columns are numbered through the round.
__device__ float* MassesOf(const ProbeRound& round, int column, int kv_head) {
  const int64_t row = int64_t{column} * round.batch.geometry().kv_heads + kv_head;
  return round.masses + row * round.most_key_bands;
}

// Starts to fill some panels of 64 rows with elements of type T. `row(i)` is where each is, and any
// past `count` become zeros.
template <typename T, typename Element, typename Row>
__device__ void LoadRows(const Row& row, int count, int dim, Range panels, Tile64 to) {
#pragma unroll 2
  for (int i = Thread() / kPanelChunks; i < 64; i += Threads() / kPanelChunks) {
    const StoredRow from = row(i);
#pragma unroll 1
    for (int panel = panels.begin; panel < panels.end; ++panel) {
      const int octet = panel * kPanelChunks + Lane() % kPanelChunks;
      const bool present = i < count && 8 * octet < dim;
      std::byte* place = to.from(panel - panels.begin).at(i, Lane() % kPanelChunks);
      if constexpr (std::is_same_v<T, Element>) {
        CopyAsync(place, from.data + 16 * octet, present);
      } else {
        const auto own = present ? Octet<Element>::At(from, octet) : Octet<Element>{};
        const auto pair = [&](int n) { return own.template PairAs<T>(n); };
        *reinterpret_cast<uint4*>(place) = {pair(0), pair(1), pair(2), pair(3)};
      }
    }
  }
  CommitCopies();
}

// Adds 64 logits, from the key at `first` on, to the masses of the lane's two columns.
__device__ void AddLogits(Fragment (&logits)[1], float scale, float soft_cap, int first,
                          const int (&positions)[2], LogSum (&masses)[2]) {
  if (soft_cap > 0) {
    ForEachElement(logits, [&](float& x, int, int) { x = SoftCap(x * scale, soft_cap); });
    scale = 1;
  }
  if (first + 63 > min(positions[0], positions[1])) {
    ForEachElement(logits, [&](float& x, int half, int key) {
      if (first + key > positions[half]) x = -kInfinity;
    });
  }
  float tops[2] = {-kInfinity, -kInfinity};
  ForEachElement(logits, [&](float x, int half, int) { tops[half] = fmaxf(tops[half], x); });
  for (float& top : tops) top = fmaxf(top * scale, -FLT_MAX / 2);
  float sums[2] = {};
  ForEachElement(logits, [&](float x, int half, int) {
    sums[half] += Exp2(fmaf(x, scale * kLog2E, -tops[half] * kLog2E));
  });
  for (int half = 0; half < 2; ++half) masses[half] = masses[half] + LogSum{tops[half], sums[half]};
}

// For these columns of the round, all of one run, and the block's bands of keys. The block's
// columns begin at `first_column`.
template <typename T, typename Query, typename Element>
__device__ void Probe(const ProbeRound& round, const QueryRun& run, Range columns,
                      int first_column) {
  extern __shared__ __align__(1024) std::byte shared[];
  const PagedBatch& batch = round.batch;
  const Geometry& g = batch.geometry();
  const auto kv_head = static_cast<int>(blockIdx.z);
  const int band_columns = kBandProbes * batch.tiling.heads_per_kv;
  // In place of another run's column comes the nearest of this one's.
  const auto nearest = [&](int i) {
    return std::clamp(first_column + i, columns.begin, columns.end - 1);
  };
  const auto band_of = [&](int column) {
    return QueryBand::Of(batch, run, round.bands.begin + column / band_columns, kv_head);
  };
  const int first_key = static_cast<int>(blockIdx.y) * kBlockBands * kBandTokens;
  const int end =
      min(band_of(columns.end - 1).queries().end, first_key + kBlockBands * kBandTokens);
  if (first_key >= end) return;

  const int panels = CeilDiv(g.head_dim, 64);
  const auto stage = [&](int i) { return Tile64{shared}.from(i * StagePanels(g)); };
  const Tile64 q = stage(2);
  __shared__ SharedArray<StoredRow, kBlockGroups> groups;  // Their first keys.
  __syncthreads();
  if (const int first = first_key + Thread() * kGroupTokens; first < end) {
    groups.data()[Thread()] = batch.pool.Token(batch.TablesOf(run), kv_head, first).key;
  }
#pragma unroll 1
  for (int warpgroup = 0; warpgroup < Warpgroups(g); ++warpgroup) {
    const auto row = [&](int i) {
      const int column = nearest(64 * warpgroup + i);
      return StoredRow{const_cast<Address>(band_of(column).q(column % band_columns))};
    };
    LoadRows<T, Query>(row, 64, g.head_dim, {0, panels}, q.from(warpgroup * panels));
  }
  const int warpgroup = UniformWarp() / 4;
  int positions[2];
  float* targets[2];
  for (int half = 0; half < 2; ++half) {
    const int column = first_column + 64 * warpgroup + FragmentRow(half);
    positions[half] = band_of(nearest(column - first_column)).position(column % kBandProbes);
    const bool writes = columns.contains(column) && Lane() % 4 == 0;
    targets[half] = writes ? MassesOf(round, column, kv_head) : nullptr;
  }

  const auto part = [&](int panel) { return Range{panel, min(panel + StagePanels(g), panels)}; };
  const auto load = [&](int first, int panel, int to) {
    const StoredRow key = groups.data()[(first - first_key) / kGroupTokens];
    const auto row = [&](int i) { return batch.pool.kv.KeyAfter(key, i); };
    LoadRows<T, Element>(row, end - first, g.head_dim, part(panel), stage(to));
  };
  const float scale = batch.OperandsOf(run).scale;
  const float soft_cap = batch.OperandsOf(run).soft_cap;
  LogSum masses[2];
  __syncthreads();
  load(first_key, 0, 0);
#pragma unroll 1
  for (int first = first_key, turn = 0; first < end; first += 64) {
    Fragment logits[1] = {};
#pragma unroll 1
    for (int panel = 0; panel < panels; panel = part(panel).end, turn ^= 1) {
      AwaitCopies<0>();
      PublishShared();
      __syncthreads();
      const bool last = part(panel).end == panels;
      if (!last || first + 64 < end)
        load(last ? first + 64 : first, last ? 0 : part(panel).end, turn ^ 1);
      MultiplyRows<T>(q.from(warpgroup * panels + panel), stage(turn), part(panel).size(),
                      logits[0]);
    }
    AddLogits(logits, scale, soft_cap, first, positions, masses);
    if (first % kBandTokens == 0 && first + 64 < end) continue;
    for (int half = 0; half < 2; ++half) {
      const float mass = std::exchange(masses[half], {}).template OverLanes<1, 4>().value();
      if (targets[half] != nullptr) targets[half][first / kBandTokens] = mass;
    }
  }
}

// A warpgroup takes 64 columns. Products are of T, so float32 is rounded for them.
template <typename T, typename Query, typename Element>
__global__ void __launch_bounds__(256, 3) ProbeKernel(const __grid_constant__ ProbeRound round) {
  const PagedBatch& batch = round.batch;
  const int band_columns = kBandProbes * batch.tiling.heads_per_kv;
  const int bands = min(round.bands.end, batch.work().bands) - round.bands.begin;
  const Range own =
      Range{0, bands * band_columns}.within(static_cast<int>(blockIdx.x), Threads() / 2);
#pragma unroll 1
  for (int column = own.begin; column < own.end;) {
    const QueryRun& run =
        WarpFind::Run(batch, &Work::bands, round.bands.begin + column / band_columns);
    const int end_band = min(run.before.bands + run.Bands().size() - round.bands.begin, bands);
    const Range columns = {column, min(own.end, end_band * band_columns)};
    Probe<T, Query, Element>(round, run, columns, own.begin);
    column = columns.end;
  }
}

struct OneWarp {
  static constexpr int kSize = 32;

  __device__ static int first() { return Lane(); }
  __device__ static auto Sum(auto x) { return LaneSum(x); }
  __device__ static int Before(bool holds) {
    return __popc(__ballot_sync(kWholeWarp, holds) & (1U << Lane()) - 1);
  }
};

// A block per band and KV head. Masses become shares in place, and their sums replace the first
// column's.
__global__ void __launch_bounds__(32 * kChoosingWarps)
    ChooseBandsKernel(const __grid_constant__ ProbeRound round) {
  const PagedBatch& batch = round.batch;
  const int index = round.bands.begin + static_cast<int>(blockIdx.x);
  if (index >= batch.work().bands) return;
  const QueryBand band = QueryBand::Of(batch, WarpFind::Run(batch, &Work::bands, index), index,
                                       static_cast<int>(blockIdx.y));
  const auto row = [&](int column) {
    return MassesOf(round, static_cast<int>(blockIdx.x) * band.columns() + column, band.kv_head);
  };
  for (int column = Warp(); column < band.columns(); column += kChoosingWarps) {
    float* masses = row(column);
    LogSum sum;
    for (int i = Lane(); i <= band.number; i += 32) sum.Add(masses[i]);
    const float total = sum.OverLanes().value();
    for (int i = Lane(); i <= band.number; i += 32) masses[i] = Exp(masses[i] - total);
  }
  __syncthreads();
  for (int i = Thread(); i <= band.number; i += Threads()) {
    float share = 0;
    for (int column = 0; column < band.columns(); ++column) share += row(column)[i];
    row(0)[i] = share;
  }
  __syncthreads();
  if (Warp() == 0) band.Choose(OneWarp(), row(0));
}

}  // namespace

void ChooseBands(const ProbeRound& round, Stream stream) {
  const Geometry& g = round.batch.geometry();
  const int warpgroups = Warpgroups(g);
  const int columns = round.bands.size() * kBandProbes * round.batch.tiling.heads_per_kv;
  const Grid grid = {dim3(CeilDiv(columns, 64 * warpgroups),
                          CeilDiv(round.most_key_bands, kBlockBands), g.kv_heads),
                     128 * warpgroups,
                     (2 * StagePanels(g) + warpgroups * CeilDiv(g.head_dim, 64)) * Tile64::kBytes};
  ForCacheType(g.dtype, [&]<typename Query>(Query) {
    using T = std::conditional_t<std::is_same_v<Query, float>, __nv_bfloat16, Query>;
    Launch(g.fp8 ? ProbeKernel<T, Query, Fp8> : ProbeKernel<T, Query, Query>, grid, stream.serial(),
           round);
  });
  Launch(ChooseBandsKernel, {dim3(round.bands.size(), g.kv_heads), 32 * kChoosingWarps},
         stream.serial(), round);
}

}  // namespace winnow::cuda
