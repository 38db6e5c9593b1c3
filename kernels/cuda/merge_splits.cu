#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/partials.cuh"

namespace winnow::cuda {
namespace {

constexpr int kWarps = 4;

// A warp per column.
template <typename T>
__global__ void __launch_bounds__(32 * kWarps)
    MergeKernel(const __grid_constant__ AttentionWork work) {
  const Tile tile = work.merges[blockIdx.x];
  const int kv_head = static_cast<int>(blockIdx.y);
  const int column = static_cast<int>(blockIdx.z) * kWarps + Warp();
  if (column >= tile.columns) return;
  const Destination<T> to(work.queries, tile, column, kv_head);
  const float* first = SplitPartial(work, tile, 0, column, kv_head);
  const auto stride = static_cast<int>(SplitPartial(work, tile, 1, column, kv_head) - first);
  const Partials splits = {first, stride, tile.splits, work.shape.geometry.value_dim};
  FollowPrevious();
  splits.count > 4 ? splits.Finish<16>(to) : splits.Finish<4>(to);
}

}  // namespace

void MergeSplits(const AttentionWork& work, Stream stream) {
  const Geometry& g = work.shape.geometry;
  const dim3 blocks(work.merge_count, g.kv_heads, work.shape.tile_columns / kWarps);
  ForCacheType(g.dtype,
               [&]<typename T>(T) { Launch(MergeKernel<T>, {blocks, 32 * kWarps}, stream, work); });
}

}  // namespace winnow::cuda
