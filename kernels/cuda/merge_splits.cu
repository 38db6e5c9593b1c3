#include "kernels/cuda/partials.cuh"

namespace winnow::cuda {
namespace {

constexpr int kWarps = 4;

// A warp per column.
template <typename T>
__global__ void MergeKernel(AttentionWork work) {
  const Tile tile = work.merges[blockIdx.x];
  const int kv_head = static_cast<int>(blockIdx.y);
  const int column = static_cast<int>(blockIdx.z) * kWarps + Warp();
  if (column >= tile.columns) return;
  const float* first = SplitPartial(work, tile, 0, column, kv_head);
  const Partials splits = {first, SplitPartial(work, tile, 1, column, kv_head) - first, tile.splits,
                           work.shape.geometry.value_dim};
  splits.Finish<T>(work.queries, tile, column, kv_head);
}

}  // namespace

void MergeSplits(const AttentionWork& work, cudaStream_t stream) {
  const Geometry& g = work.shape.geometry;
  const dim3 grid(work.merge_count, g.kv_heads, work.shape.tile_columns() / kWarps);
  ForCacheType(g.dtype,
               [&]<typename T>(T) { MergeKernel<T><<<grid, 32 * kWarps, 0, stream>>>(work); });
}

}  // namespace winnow::cuda
