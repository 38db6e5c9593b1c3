// Attention for a prompt's tiles of 128 columns on Hopper, as FlashAttention-3 describes it (Shah
// and others, 2024): a block per task and KV head. One warpgroup streams keys. The two others take
// 64 columns each, and take turns at the tensor cores, so that one's softmax runs beside the
// other's products. Tiles of 64 columns, such as a round of drafts, need only one of those two.
#include <cudaTypedefs.h>

#include "kernels/cuda/attention/prefill_stages.cuh"
#include "kernels/cuda/attention/warpgroup_softmax.cuh"
#include "kernels/cuda/primitives/async_barrier.cuh"
#include "kernels/cuda/primitives/overlap.cuh"

namespace winnow::cuda {
namespace {

constexpr int ThreadsFor(int columns) { return 128 + 128 * columns / 64; }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A warpgroup's 64 columns.
template <typename T, int kPanels, bool kTakesTurns>
class PrefillAttention {
 public:
  __device__ PrefillAttention(const PagedBatch& batch, const BlockTask& task, int number,
                              PrefillStages<kPanels>& stages, std::byte* shared, const Range* views)
      : steps_(task),
        skipped_(task.skipped),
        number_(number),
        stages_(stages),
        shared_(shared),
        views_(views + 64 * number),
        scale_(batch.OperandsOf(task.run).scale),
        soft_cap_(batch.OperandsOf(task.run).soft_cap) {}

  // A step's logits are computed together with the previous step's sums of values.
  __device__ void Run() {
    const int count = steps_.count();
    if (count == 0) return;
    if (number_ == 1) PassTurn();
    stages_.keys.Await(0);
    AwaitTurn();
    StartLogits(0);
    PassTurn();
    AwaitGroups<0>(logits_);
    Exponentiate(0);
    Round();
#pragma unroll 1
    for (int step = 1; step < count; ++step) {
      stages_.keys.Await(step);
      AwaitTurn();
      StartLogits(step);
      stages_.values.Await(step - 1);
      StartSums(step - 1);
      PassTurn();
      AwaitGroups<1>(logits_);
      const float2 decays = Exponentiate(step);
      EndSums(step - 1);
      if (__any_sync(kWholeWarp, decays.x != 1 || decays.y != 1)) softmax.Decay(decays);
      Round();
    }
    stages_.values.Await(count - 1);
    StartSums(count - 1);
    EndSums(count - 1);
    // The turn that was passed last.
    if (number_ == 0) AwaitTurn();
  }

  WarpgroupSoftmax<kPanels> softmax;

 private:
  static constexpr int kFirstTurnBarrier = kStreamBarrier + 1;
  static constexpr int kQueryBytes = kPanels * Tile64::kBytes;

  __device__ void AwaitTurn() const {
    if (kTakesTurns) SyncThreads(kFirstTurnBarrier + number_, 256);
  }
  __device__ void PassTurn() const {
    if (kTakesTurns) ArriveAt(kFirstTurnBarrier + 1 - number_, 256);
  }

  __device__ void StartLogits(int step) {
    StartRows<T, kPanels>({shared_ + number_ * kQueryBytes},
                          Ring<kPanels>::Stage(shared_ + 2 * kQueryBytes, step), logits_);
  }
  __device__ void StartSums(int step) {
    std::byte* memory = shared_ + 2 * kQueryBytes + PrefillShape::kRingBytes;
    StartPanels<T>(weights_, Ring<kPanels>::Stage(memory, step), softmax.output);
  }

  __device__ float2 Exponentiate(int step) {
    stages_.keys.Release(step);
    float scale = scale_;
    if (soft_cap_ > 0) {
      ForEachElement(logits_, [&](float& x, int, int) { x = SoftCap(x * scale_, soft_cap_); });
      scale = 1;
    }
    if (steps_.is_edge(step)) {
      const Range seen[2] = {Seen(step, 0), Seen(step, 1)};
      ForEachElement(logits_, [&](float& x, int half, int key) {
        if (!seen[half].contains(key)) x = -kInfinity;
      });
    }
    return softmax.Exponentiate(logits_, scale);
  }

  __device__ void Round() {
    for (int i = 0; i < 2; ++i) AsLeftSide<T>(logits_[i], weights_ + 4 * i);
  }

  __device__ void EndSums(int step) {
    AwaitGroups<0>(softmax.output);
    if (steps_.is_edge(step)) {
      const auto* poisoned =
          reinterpret_cast<const uint32_t*>(&stages_.poisoned[step % Ring<kPanels>::kStages]);
#pragma unroll 1
      for (int word = 0; word < PrefillShape::kKeys / 32; ++word) {
        const uint32_t keys = __shfl_sync(kWholeWarp, Lane() == 0 ? poisoned[word] : 0, 0);
        for (uint32_t rest = keys; rest != 0; rest &= rest - 1) {
          const int key = 32 * word + __ffs(static_cast<int>(rest)) - 1;
          for (int half = 0; half < 2; ++half) {
            if (Seen(step, half).contains(key)) softmax.sum[half] = NAN;
          }
        }
      }
    }
    stages_.values.Release(step);
  }

  // The keys of a step that one of the lane's columns sees, counted from its first.
  __device__ Range Seen(int step, int half) const {
    const Range view = views_[FragmentRow(half)];
    const int first = steps_.first_key(step);
    return {view.begin - first, min(view.end - skipped_, steps_.slots.end) - first};
  }

  Steps steps_;
  int skipped_;
  int number_;
  PrefillStages<kPanels>& stages_;
  std::byte* shared_;  // The queries, the keys and the values.
  const Range* views_;
  float scale_;
  float soft_cap_;
  Fragment logits_[2] = {};
  uint4 weights_[8];
};

#endif

template <typename T, int kPanels, int kColumns>
__global__ void __launch_bounds__(ThreadsFor(kColumns), 1)
    PrefillKernel(const __grid_constant__ PagedBatch batch, const __grid_constant__ PoolMaps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr bool kBoth = kColumns == PrefillShape::kColumns;
  extern __shared__ __align__(1024) std::byte shared[];
  __shared__ PrefillStages<kPanels> stages;
  __shared__ SharedArray<Range, kColumns> views;
  // The blocks that run together take the same KV head, so that they find its keys in the L2 cache.
  const Geometry& g = batch.geometry();
  const auto index = static_cast<int>(blockIdx.x);
  if (index >= batch.work().tasks[kWide]) return PassOnPrevious();
  const BlockTask& task =
      BlockTask::Find(batch, kWide, index * g.kv_heads + static_cast<int>(blockIdx.y));
  task.LoadColumns(batch, {g, kColumns}, Tile64{shared}, views.data());
  if (Thread() == 0) {
    stages.keys.Open(kColumns / 16);
    stages.values.Open(kColumns / 16);
    InitBarrier(stages.edge_landed, 1);
  }
  AwaitCopies<0>();
  PublishShared();
  __syncthreads();
  FollowPrevious();

  const int warpgroup = UniformWarp() / 4;
  if (warpgroup == 0) {
    if constexpr (kBoth) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    std::byte* keys = shared + 2 * kPanels * Tile64::kBytes;
    StreamKeys<T>(batch.pool, maps, task, stages, keys, keys + PrefillShape::kRingBytes);
  } else {
    if constexpr (kBoth) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    PrefillAttention<T, kPanels, kBoth> attention(batch, task, warpgroup - 1, stages, shared,
                                                  views.data());
    attention.Run();
    attention.softmax.template Store<T>(batch, task, 64 * (warpgroup - 1), 0);
  }
#endif
}

template <typename T, int kPanels>
auto KernelFor(int columns) {
  return columns == 64 ? PrefillKernel<T, kPanels, 64> : PrefillKernel<T, kPanels, 128>;
}

// None for strides that the copy engine cannot take.
std::optional<CUtensorMap> MapOf(const Geometry& g, const PageArray& array) {
  static const auto kEncode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const auto size = [](int64_t x) { return static_cast<cuuint64_t>(x); };
  const cuuint64_t sizes[] = {size(g.head_dim), size(g.page_tokens), size(g.kv_heads), 1U << 31};
  const cuuint64_t strides[] = {size(array.row_stride), size(array.head_stride),
                                size(array.page_stride)};
  const cuuint32_t box[] = {64, kSlotAlignment, 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map = {};
  if (kEncode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, array.base, sizes, strides, box, steps,
              CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    return std::nullopt;
  }
  return map;
}

}  // namespace

// Code for any other GPU has an empty kernel, which needs next to no registers.
bool HasPrefillKernel() {
  cudaFuncAttributes attributes{};
  cudaFuncGetAttributes(&attributes, PrefillKernel<__half, 1, PrefillShape::kColumns>);
  return attributes.numRegs > 64;
}

bool AttendPrefill(const PagedBatch& batch, int tasks, Stream stream) {
  const Geometry& g = batch.geometry();
  const auto keys = MapOf(g, batch.pool.kv.keys);
  const auto values = MapOf(g, batch.pool.kv.values);
  if (!keys || !values) return false;
  const PoolMaps maps = {*keys, *values};
  const int columns = batch.tiling.kernels[kWide].tile_columns;
  const Grid grid = {dim3(tasks, g.kv_heads), ThreadsFor(columns), PrefillShape::SharedBytes(g)};
  ForHalfType(g.dtype, [&]<typename T>(T) {
    Launch(g.head_dim == 64 ? KernelFor<T, 1>(columns) : KernelFor<T, 2>(columns), grid, stream,
           batch, maps);
  });
  return true;
}

}  // namespace winnow::cuda
