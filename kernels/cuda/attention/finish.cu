// The end of every call: merges the columns that were split, and fills in what is left of each row.
#include "kernels/cuda/attention/partials.cuh"
#include "kernels/cuda/primitives/find.cuh"
#include "kernels/cuda/primitives/overlap.cuh"
#include "kernels/leftovers.h"

namespace winnow::cuda {
namespace {

constexpr int kWarps = 4;

// A warp per split column and KV head, and after `merging_warps` a warp per row.
template <typename T>
__global__ void __launch_bounds__(32 * kWarps)
    FinishKernel(const __grid_constant__ PagedBatch batch, int merging_warps) {
  const Geometry& g = batch.geometry();
  const int warp = static_cast<int>(blockIdx.x) * kWarps + Warp();
  if (const int row = warp - merging_warps; row >= 0) {
    // No other kernel writes what this does.
    if (row < batch.rows) FillLeftovers<WarpFind>(batch, row, Lane(), 32);
    return PassOnPrevious();
  }
  const int index = warp / g.kv_heads;
  const int kv_head = warp % g.kv_heads;
  if (index >= batch.work().merged) return;
  const QueryRun& run = WarpFind::Run(batch, &Work::merged, index);
  const int column = index - run.before.merged;
  const Destination<T> to(Column::Of(batch, run, column, kv_head));
  const Partials splits = {batch.Partial(run, column, kv_head, 0), PagedBatch::PartialFloats(g),
                           run.splits, g.value_dim};
  FollowPrevious();
  splits.count > 4 ? splits.Finish<16>(to) : splits.Finish<4>(to);
}

}  // namespace

void Finish(const PagedBatch& batch, int merged, Stream stream) {
  const int merging_warps = RoundUp(merged * batch.geometry().kv_heads, kWarps);
  const Grid grid = {dim3(CeilDiv(merging_warps + batch.rows, kWarps)), 32 * kWarps};
  ForCacheType(batch.geometry().dtype,
               [&]<typename T>(T) { Launch(FinishKernel<T>, grid, stream, batch, merging_warps); });
}

}  // namespace winnow::cuda
