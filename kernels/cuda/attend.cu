// Attention over a range of tokens or a read list: a block per task and KV head.
// attention_plan.h says what a task is, and tuning.h how a block divides it.
#include "kernels/cuda/attend_loader.cuh"
#include "kernels/cuda/attend_warp.cuh"
#include "kernels/cuda/partials.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 32 * AttentionShape::kWarps;

// Starts copying the tile's queries, and notes what each column can see.
__device__ void LoadColumns(const AttentionWork& work, const Tile& tile, int kv_head, std::byte* q,
                            Range* views) {
  const AttentionShape& shape = work.shape;
  const int bytes = shape.geometry.key_bytes();
  for (int column = static_cast<int>(threadIdx.x) / kLanesPerRow; column < shape.tile_columns();
       column += kThreads / kLanesPerRow) {
    const int source = min(column, tile.columns - 1);
    const Query& query = work.queries.data[tile.query(source, work.queries.group())];
    const int64_t head = tile.q_head(source, work.queries.group(), kv_head);
    CopyRow(q + column * shape.key_stride(), shape.key_stride(), query.q + head * bytes, bytes,
            column == source);
    if (Lane() % kLanesPerRow == 0) views[column] = query.view;
  }
}

__device__ void AwaitOldestStage(int stages) {
  static_assert(AttentionShape::kMaxStages == 3);
  if (stages == 3) return AwaitCopies<2>();
  stages == 2 ? AwaitCopies<1>() : AwaitCopies<0>();
}

// Merges the warps' results, into the output or into the split's partial result.
template <typename T>
__device__ void WriteResults(const AttentionWork& work, const AttentionTask& task, int kv_head,
                             const float* results) {
  const AttentionShape& shape = work.shape;
  for (int column = Warp(); column < task.tile.columns; column += AttentionShape::kWarps) {
    const Partials warps = {results + column * shape.partial_floats(),
                            shape.tile_columns() * shape.partial_floats(), shape.key_warps,
                            shape.geometry.value_dim};
    if (task.tile.splits == 1) {
      warps.Finish<T>(work.queries, task.tile, column, kv_head);
      continue;
    }
    float* partial = SplitPartial(work, task.tile, task.split, column, kv_head);
    const float mass = warps.Merge(-kInfinity, [&](int channel, float4 x) {
      *reinterpret_cast<float4*>(partial + channel) = x;
    });
    if (Lane() == 0) partial[shape.geometry.value_dim] = mass;
  }
}

template <typename T, int kValueTiles, int kColumnTiles>
__global__ void __launch_bounds__(kThreads)
    AttendKernel(const __grid_constant__ AttentionWork work) {
  extern __shared__ __align__(16) std::byte shared[];
  __shared__ int tokens[AttentionShape::kMaxStages][AttentionShape::kMaxStageKeys];
  __shared__ Range views[AttentionShape::kMaxTileColumns];
  const AttentionShape& shape = work.shape;
  const Geometry& g = shape.geometry;
  const AttentionTask task = work.tasks[blockIdx.x];
  const Query& query = work.queries.data[task.tile.first_query];
  const int kv_head = static_cast<int>(blockIdx.y);
  const auto stage = [&](int i) { return shared + shape.query_bytes() + i * shape.stage_bytes(); };

  // Fill the pipeline. The queries arrive with its first stage.
  KeyLoader loader(shape, task, query, kv_head);
  LoadColumns(work, task.tile, kv_head, shared, views);
  int filling = 0;
#pragma unroll 1
  for (; filling < shape.stages - 1; ++filling) loader.Load(stage(filling), tokens[filling]);

  const int key_warp = Warp() / shape.column_warps;
  const int first_key = 16 * key_warp;
  const int first_column = Warp() % shape.column_warps * shape.warp_columns();
  const bool active = key_warp < shape.key_warps && first_column < task.tile.columns;
  WarpAttention<T, kValueTiles, kColumnTiles> attention(query.scale, query.soft_cap);
  for (int slot = task.slots.begin; slot < task.slots.end; slot += shape.stage_keys()) {
    loader.Load(stage(filling), tokens[filling]);
    // The oldest stage is used now, and filled next.
    filling = filling + 1 == shape.stages ? 0 : filling + 1;
    AwaitOldestStage(shape.stages);
    __syncthreads();
    if (active) {
      const int key_stride = shape.key_stride();
      const int value_stride = shape.value_stride();
      attention.Attend({shared + first_column * key_stride, key_stride, g.head_dim},
                       {stage(filling) + first_key * key_stride, key_stride, g.head_dim},
                       {stage(filling) + shape.values_offset() + first_key * value_stride,
                        value_stride, g.value_dim},
                       tokens[filling] + first_key, views + first_column, task.tile.seen_by_all);
    }
    __syncthreads();
  }

  // With no slots, the queries may still be on their way to the memory that is reused here.
  CommitCopies();
  AwaitCopies<0>();
  __syncthreads();
  auto* results = reinterpret_cast<float*>(shared);
  if (active) {
    const int row = key_warp * shape.tile_columns() + first_column;
    attention.Store(results + row * shape.partial_floats(), shape.partial_floats(), g.value_dim);
  }
  __syncthreads();
  WriteResults<T>(work, task, kv_head, results);
}

// For values of up to kValueDim channels.
template <typename T, int kValueDim>
void Launch(const AttentionWork& work, cudaStream_t stream) {
  constexpr int kWide = std::is_same_v<T, float> ? 1 : WideColumnTiles(kValueDim);
  const auto kernel = work.shape.column_tiles == 1 ? AttendKernel<T, kValueDim / 16, 1>
                                                   : AttendKernel<T, kValueDim / 16, kWide>;
  LaunchWithShared(kernel, dim3(work.task_count, work.shape.geometry.kv_heads), kThreads,
                   work.shape.shared_bytes(), stream, work);
}

}  // namespace

void Attend(const AttentionWork& work, cudaStream_t stream) {
  const Geometry& g = work.shape.geometry;
  ForCacheType(g.dtype, [&]<typename T>(T) {
    if (g.value_dim <= 128) return Launch<T, 128>(work, stream);
    if (g.value_dim <= 256) return Launch<T, 256>(work, stream);
    Launch<T, kMaxValueDim>(work, stream);
  });
}

}  // namespace winnow::cuda
