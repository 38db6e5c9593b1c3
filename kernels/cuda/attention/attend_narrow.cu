// Attention for up to 8 columns, which is bound by memory: a block per task and KV head. Each warp
// streams its own keys through its own stages, and meets the others only at the end.
#include "kernels/cuda/attention/attend_warp.cuh"
#include "kernels/cuda/attention/key_loader.cuh"
#include "kernels/cuda/primitives/overlap.cuh"

namespace winnow::cuda {
namespace {

constexpr int kKeys = AttentionShape::kNarrowKeys;
constexpr int kMaxWarps = AttentionShape::kNarrowWarps;
// A grid has no more blocks than this. Its size is only a bound, and idle blocks are not free.
constexpr int kMostBlocks = 4096;

// Merges the warps' results, into the output or into the split's partial result.
template <typename T>
__device__ void WriteResults(const PagedBatch& batch, const AttentionShape& shape,
                             const BlockTask& task, const float* results) {
  for (int i = Warp(); i < task.columns; i += shape.warps) {
    const Partials warps = {results + i * shape.partial_floats(), shape.warp_bytes() / 4,
                            shape.warps, shape.geometry.value_dim};
    if (task.run.splits == 1) {
      warps.Finish<kMaxWarps>(Destination<T>(task.ColumnAt(batch, i)));
    } else {
      warps.MergeInto<kMaxWarps>(task.PartialAt(batch, i));
    }
  }
}

template <typename T, int kValueDim>
__device__ void Attend(const PagedBatch& batch, const AttentionShape& shape,
                       const BlockTask& task) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ Labels<kKeys> all_labels[kMaxWarps][AttentionShape::kMaxStages];
  __shared__ SharedArray<Range, AttentionShape::kNarrowColumns> view_memory;
  Range* views = view_memory.data();

  const Panels<AttentionShape::kNarrowColumns> q = {shared};
  std::byte* own = shared + shape.query_bytes() + Warp() * shape.warp_bytes();
  const auto stage = [&](int i) { return Panels<kKeys>{own + i * shape.stage_bytes()}; };
  Labels<kKeys>* labels = all_labels[Warp()];
  const int first_slot = task.slots.begin + kKeys * Warp();
  const int stride = kKeys * shape.warps;

  task.LoadColumns(batch, shape, q, views);
  KeyLoader<T, kKeys, kKeys> loader(batch.pool, shape, task, first_slot, stride);
  WarpAttention<T, kValueDim / 16> attention(shape, batch.OperandsOf(task.run));
  FollowPrevious();
  loader.Locate();

  // The first turns only fill the pipeline. Then the oldest stage is used, and filled next.
  const int pending = shape.stages - 1;
  int filling = 0;
  bool started = false;
#pragma unroll 1
  for (int slot = first_slot - pending * stride; !started || slot < task.slots.end;
       slot += stride) {
    loader.Load(stage(filling), labels[filling]);
    loader.Locate();
    filling = filling == pending ? 0 : filling + 1;
    if (slot < first_slot) continue;
    AwaitCopies(pending);
    if (!started) __syncthreads();  // For the queries.
    started = true;
    if (slot >= task.slots.end) break;
    loader.Finish(stage(filling), labels[filling]);
    attention.Attend(q, stage(filling), labels[filling].tokens,
                     task.weights == nullptr ? nullptr : labels[filling].weights, views,
                     task.seen_by_all);
    __syncwarp();
  }

  attention.Store(reinterpret_cast<float*>(own));
  __syncthreads();
  WriteResults<T>(batch, shape, task, reinterpret_cast<float*>(shared + shape.query_bytes()));
}

template <typename T, int kValueDim>
__global__ void __launch_bounds__(32 * kMaxWarps, kValueDim <= 128 ? 4 : 1)
    NarrowAttention(const __grid_constant__ PagedBatch batch,
                    const __grid_constant__ AttentionShape shape) {
  const int count = batch.work().tasks[kNarrow] * shape.geometry.kv_heads;
#pragma unroll 1
  for (auto i = static_cast<int>(blockIdx.x); i < count; i += static_cast<int>(gridDim.x)) {
    Attend<T, kValueDim>(batch, shape, BlockTask::Find(batch, kNarrow, i));
    __syncthreads();
  }
  PassOnPrevious();
}

}  // namespace

void AttendNarrow(const PagedBatch& batch, const AttentionShape& shape, int tasks, Stream stream) {
  const Geometry& g = shape.geometry;
  const Grid grid = {dim3(std::min(tasks * g.kv_heads, kMostBlocks)), 32 * shape.warps,
                     shape.shared_bytes()};
  ForCacheType(g.dtype, [&]<typename T>(T) {
    Launch(g.value_dim <= 128 ? NarrowAttention<T, 128> : NarrowAttention<T, kMaxValueDim>, grid,
           stream, batch, shape);
  });
}

}  // namespace winnow::cuda
