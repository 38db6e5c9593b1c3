// Attention for up to 8 columns, which is bound by memory: a block per task and KV head. Each warp
// streams its own keys through its own stages, and meets the others only at the end.
#include "kernels/cuda/attend_warp.cuh"
#include "kernels/cuda/key_loader.cuh"
#include "kernels/cuda/overlap.cuh"

namespace winnow::cuda {
namespace {

constexpr int kKeys = AttentionShape::kNarrowKeys;
constexpr int kMaxWarps = AttentionShape::kNarrowWarps;

// Merges the warps' results, into the output or into the split's partial result.
template <typename T>
__device__ void WriteResults(const AttentionWork& work, const AttentionTask& task, int kv_head,
                             const float* results) {
  const AttentionShape& shape = work.shape;
  for (int column = Warp(); column < task.tile.columns; column += shape.warps) {
    const Partials warps = {results + column * shape.partial_floats(), shape.warp_bytes() / 4,
                            shape.warps, shape.geometry.value_dim};
    if (task.tile.splits == 1) {
      warps.Finish<kMaxWarps>(Destination<T>(work.queries, task.tile, column, kv_head));
      continue;
    }
    float* partial = SplitPartial(work, task.tile, task.split, column, kv_head);
    const float mass = warps.Merge<kMaxWarps>(-kInfinity, [&](int channel, float4 x) {
      *reinterpret_cast<float4*>(partial + channel) = x;
    });
    if (Lane() == 0) partial[shape.geometry.value_dim] = mass;
  }
}

template <typename T, int kValueDim>
__global__ void __launch_bounds__(32 * kMaxWarps)
    NarrowAttention(const __grid_constant__ AttentionWork work) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ Labels<kKeys> all_labels[kMaxWarps][AttentionShape::kMaxStages];
  __shared__ SharedArray<Range, AttentionShape::kNarrowColumns> view_memory;
  Range* views = view_memory.data();
  const AttentionShape& shape = work.shape;
  const AttentionTask task = work.tasks[blockIdx.x / shape.geometry.kv_heads];
  const int kv_head = static_cast<int>(blockIdx.x % shape.geometry.kv_heads);
  const Query& query = work.queries.data[task.tile.first_query];

  const Panels<AttentionShape::kNarrowColumns> q = {shared};
  std::byte* own = shared + shape.query_bytes() + Warp() * shape.warp_bytes();
  const auto stage = [&](int i) { return Panels<kKeys>{own + i * shape.stage_bytes()}; };
  Labels<kKeys>* labels = all_labels[Warp()];
  const int first_slot = task.slots.begin + kKeys * Warp();
  const int stride = kKeys * shape.warps;

  LoadColumns(work, task.tile, kv_head, q, views);
  KeyLoader<T, kKeys, kKeys> loader(shape, task, query, kv_head, first_slot, stride);
  WarpAttention<T, kValueDim / 16> attention(shape, query);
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
    filling = filling == pending ? 0 : filling + 1;
    if (slot < first_slot) continue;
    AwaitCopies(pending);
    if (!started) __syncthreads();  // For the queries.
    started = true;
    if (slot >= task.slots.end) break;
    loader.Finish(stage(filling), labels[filling]);
    attention.Attend(q, stage(filling), labels[filling].tokens, views, task.tile.seen_by_all);
    __syncwarp();
  }

  attention.Store(reinterpret_cast<float*>(own));
  __syncthreads();
  WriteResults<T>(work, task, kv_head, reinterpret_cast<float*>(shared + shape.query_bytes()));
}

}  // namespace

void AttendNarrow(const AttentionWork& work, Stream stream) {
  const Geometry& g = work.shape.geometry;
  const Grid grid = {dim3(work.task_count * g.kv_heads), 32 * work.shape.warps,
                     work.shape.shared_bytes()};
  ForCacheType(g.dtype, [&]<typename T>(T) {
    Launch(g.value_dim <= 128 ? NarrowAttention<T, 128> : NarrowAttention<T, kMaxValueDim>, grid,
           stream, work);
  });
}

}  // namespace winnow::cuda
