// Attention for many columns, as in prefill and MLA, which is bound by the tensor cores: a block
// per task and KV head. Two warpgroups share two stages of keys.
#include "kernels/cuda/attention/attend_warpgroup.cuh"
#include "kernels/cuda/attention/key_loader.cuh"
#include "kernels/cuda/primitives/overlap.cuh"

namespace winnow::cuda {
namespace {

constexpr int kKeys = AttentionShape::kWideKeys;
constexpr int kWarpKeys = kKeys / AttentionShape::kWideWarps;
constexpr int kThreads = 32 * AttentionShape::kWideWarps;

// Calls `body(Chunk<T>&)` with this thread's share of the values.
template <typename T, typename Body>
__device__ void ForEachChunk(Tile64 values, int panels, const Body& body) {
#pragma unroll 1
  for (int i = Thread(); i < panels * Tile64::kBytes / 16; i += kThreads) {
    body(reinterpret_cast<Chunk<T>*>(values.data)[i]);
  }
}

// A value that only some columns see must not reach the others even as 0 * NaN. So those that are
// not finite are added apart, and leave zeros for the tensor cores.
template <typename T, int kPanels>
__device__ void SetAsideNonFinite(WarpgroupAttention<T, kPanels>& attention, Tile64 values,
                                  int panels, const int* tokens, const Range* views) {
  bool finite = true;
  ForEachChunk<T>(values, panels, [&](const Chunk<T>& chunk) { finite &= chunk.finite(); });
  if (__syncthreads_and(finite)) return;
  attention.AccumulateNonFinite(values, tokens, views);
  __syncthreads();
  ForEachChunk<T>(values, panels, [](Chunk<T>& chunk) {
    for (T& value : chunk.values) value = isfinite(static_cast<float>(value)) ? value : T{};
  });
  PublishShared();
  __syncthreads();
}

template <typename T, int kPanels>
__global__ void __launch_bounds__(kThreads, kPanels == 2 ? 2 : 1)
    WideAttention(const __grid_constant__ PagedBatch batch,
                  const __grid_constant__ AttentionShape shape) {
  extern __shared__ __align__(1024) std::byte shared[];
  __shared__ Labels<kKeys> labels[2];
  __shared__ SharedArray<Range, 2 * AttentionShape::kWideColumns> view_memory;
  Range* views = view_memory.data();
  const auto index = static_cast<int>(blockIdx.x);
  if (index >= batch.work().tasks[kWide] * shape.geometry.kv_heads) return PassOnPrevious();
  const BlockTask& task = BlockTask::Find(batch, kWide, index);
  const Tile64 q = {shared};
  const auto stage = [&](int i) {
    return Tile64{shared + shape.query_bytes() + i * shape.stage_bytes()};
  };

  task.LoadColumns(batch, shape, q, views);
  KeyLoader<T, kKeys, kWarpKeys> loader(batch.pool, shape, task,
                                        task.slots.begin + kWarpKeys * Warp(), kKeys);
  WarpgroupAttention<T, kPanels> attention(shape, batch.OperandsOf(task.run));
  const bool active = __shfl_sync(kWholeWarp, attention.active(task), 0);
  const int steps = CeilDiv(task.slots.size(), kKeys);
  FollowPrevious();
  loader.Locate();
  loader.Load(stage(0), labels[0]);
  loader.Locate();

#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const Tile64 keys = stage(step % 2);
    const Tile64 values = keys.from(shape.first_value_panel());
    AwaitCopies<0>();
    loader.Finish(keys, labels[step % 2]);
    PublishShared();
    __syncthreads();
    loader.Load(stage(1 - step % 2), labels[1 - step % 2]);

    const int* tokens = labels[step % 2].tokens;
    bool masked = false;
    bool contested = false;
    for (const int token : {tokens[Lane()], tokens[Lane() + 32]}) {
      masked |= !task.seen_by_all.contains(token);
      contested |= !task.seen_by_all.contains(token) && token >= 0;
    }
    uint4 weights[4];
    if (active) {
      attention.Weigh(q, keys, __any_sync(kWholeWarp, masked) ? tokens : nullptr,
                      task.weights == nullptr ? nullptr : labels[step % 2].weights, views, weights);
    }
    if (__any_sync(kWholeWarp, contested)) {
      SetAsideNonFinite(attention, values, shape.value_panels(), tokens, views);
    }
    // Any earlier, what it finds would be spilled to make room for the logits.
    loader.Locate();
    if (active) attention.Accumulate(values, weights);
  }
  AwaitCopies<0>();
  if (active) attention.Store(batch, task);
}

}  // namespace

void AttendWide(const PagedBatch& batch, const AttentionShape& shape, int tasks, Stream stream) {
  const Geometry& g = shape.geometry;
  ForHalfType(g.dtype, [&]<typename T>(T) {
    Launch(g.value_dim <= 128 ? WideAttention<T, 2>
                              : WideAttention<T, AttentionShape::kWideChannels / 64>,
           {dim3(tasks * g.kv_heads), kThreads, shape.shared_bytes()}, stream, batch, shape);
  });
}

}  // namespace winnow::cuda
