// Attention over a pattern in which each 64 queries name the same keys, as in a pattern of blocks.
// A warpgroup takes those queries, and multiplies dense tiles of 64 of their keys.
#include "kernels/cuda/attention/warpgroup_softmax.cuh"
#include "kernels/cuda/operators/run.h"
#include "kernels/cuda/primitives/overlap.cuh"

namespace winnow::cuda {
namespace {

constexpr int kTile = SparseAttentionParams::kTileRows;
constexpr int kThreads = 128;

// Starts copying a tile, as one group. `number(i)` is its ith row's in the array, or -1 for zeros.
template <typename T, int kPanels, typename Number>
__device__ void LoadTile(const void* array, int dim, const Number& number, Tile64 to) {
#pragma unroll
  for (int i = 0; i < kTile; i += kThreads / kPanelChunks) {
    const int row = i + Thread() / kPanelChunks;
    const int64_t own = number(row);
    for (int panel = 0, chunk = Lane() % kPanelChunks; panel < kPanels;
         ++panel, chunk += kPanelChunks) {
      CopyAsync(to.at(row, chunk), static_cast<const T*>(array) + own * dim + 8 * chunk,
                own >= 0 && 8 * chunk < dim);
    }
  }
  CommitCopies();
}

template <int kPending>
__device__ void AwaitTiles() {
  AwaitCopies<kPending>();
  PublishShared();
  __syncthreads();
}

template <typename T, int kPanels>
__global__ void __launch_bounds__(kThreads, 4)
    Attend(const __grid_constant__ SparseAttentionParams p) {
  extern __shared__ __align__(1024) std::byte shared[];
  __shared__ int all_columns[2][kTile];  // -1 past the end.
  const Tile64 q = {shared};
  const Tile64 keys = q.from(kPanels);
  const Tile64 values = keys.from(kPanels);

  const int tiles = CeilDiv(p.masks.queries, kTile);
  const int matrix = static_cast<int>(p.rows.begin / p.masks.queries + blockIdx.x / tiles);
  const int first = matrix * p.masks.queries + static_cast<int>(blockIdx.x % tiles) * kTile;
  const Range own = {
      max(first, static_cast<int>(p.rows.begin)),
      min(min(first + kTile, (matrix + 1) * p.masks.queries), static_cast<int>(p.rows.end))};
  if (own.size() <= 0) return;
  LoadTile<T, kPanels>(
      p.q, p.dim, [&](int i) { return own.contains(first + i) ? first + i : -1; }, q);
  const Row row = p.pattern.rows[own.begin];
  const bool masked = p.masks.padding != nullptr || p.masks.pairs != nullptr;

  WarpgroupSoftmax<kPanels> softmax;
#pragma unroll 1
  for (int pair = 0; pair < row.count; pair += kTile) {
    int* columns = all_columns[pair / kTile % 2];
    if (const int i = pair + Thread(); Thread() < kTile) {
      columns[Thread()] = i < row.count ? p.pattern.column(row, i) : -1;
    }
    __syncthreads();
    LoadTile<T, kPanels>(p.k, p.dim, [&](int i) { return columns[i]; }, keys);
    LoadTile<T, kPanels>(p.v, p.value_dim, [&](int i) { return columns[i]; }, values);

    Fragment logits[1] = {};
    AwaitTiles<1>();
    MultiplyRows<T>(q, keys, kPanels, logits[0]);
    if (masked || pair + kTile > row.count) {
      const Masks::OfRow masks[2] = {p.masks.of(min(first + FragmentRow(0), own.end - 1)),
                                     p.masks.of(min(first + FragmentRow(1), own.end - 1))};
      ForEachElement(logits, [&](float& x, int half, int key) {
        if (columns[key] < 0 || !masks[half].keeps(columns[key])) x = -kInfinity;
      });
    }
    softmax.Decay(softmax.Exponentiate(logits, static_cast<float>(p.scale)));
    uint4 weights[4];
    AsLeftSide<T>(logits[0], weights);
    Tile64 panels[kPanels];
    for (int i = 0; i < kPanels; ++i) panels[i] = values.from(i);
    AwaitTiles<0>();
    MultiplyPanels<T>(weights, panels, softmax.output);
  }
  AwaitCopies<0>();

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float factor = Reciprocal(LaneSum<1, 4>(softmax.sum[half]));
    const int index = first + FragmentRow(half);
    if (!own.contains(index)) continue;
    T* y = static_cast<T*>(p.y) + int64_t{index} * p.value_dim;
    softmax.ForEachPair(half, factor, p.value_dim, [&](int channel, float2 x) {
      *reinterpret_cast<uint32_t*>(y + channel) = Pack<T>(x.x, x.y);
    });
  }
}

}  // namespace

bool RunInTiles(const SparseAttentionParams& params, const Target& on) {
  const int panels = CeilDiv(std::max(params.dim, params.value_dim), 64);
  if (!params.tiled || SizeOf(params.dtype) != 2 || panels > 2) return false;
  const int queries = params.masks.queries;
  const int64_t matrices = CeilDiv(params.rows.end, queries) - params.rows.begin / queries;
  const Grid grid = {dim3(matrices * CeilDiv(queries, kTile)), kThreads,
                     3 * panels * Tile64::kBytes};
  ForHalfType(params.dtype, [&]<typename T>(T) {
    Launch(panels == 1 ? Attend<T, 1> : Attend<T, 2>, grid, {on.stream, /*overlap=*/false}, params);
  });
  return true;
}

}  // namespace winnow::cuda
