// Builds `mean` and `min_max` summaries, a block per unit and head.
#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/overlap.cuh"
#include "kernels/cuda/storage/unit_keys.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 128;
static_assert(8 * kThreads >= kMaxHeadDim);

template <typename Element>
__global__ void __launch_bounds__(kThreads, 8)
    SummarizeKernel(const __grid_constant__ PagedBatch batch) {
  __shared__ __align__(16) float folded[8 * kThreads];
  ReleaseNext();
  if (!UnitKeys::Exist(batch)) return PassOnPrevious();
  const Geometry& g = batch.geometry();
  const UnitKeys keys(batch);
  Address summary = keys.representation();
  const auto store = [&](Address row, float identity, const auto& combine, float factor) {
    keys.Fold<Element>(identity, combine, folded, [](int, int, const Octet<Element>&) {});
    for (int c = Thread(); c < g.head_dim; c += kThreads)
      SetElement(row, g.dtype, c, factor * folded[c]);
  };
  if (g.representation == Representation::kMean) {
    store(summary, 0, [](float a, float b) { return a + b; }, 1 / static_cast<float>(g.block_size));
  } else {
    store(summary, kInfinity, [](float a, float b) { return fminf(a, b); }, 1);
    __syncthreads();
    store(summary + g.key_bytes(), -kInfinity, [](float a, float b) { return fmaxf(a, b); }, 1);
  }
  PassOnPrevious();
}

}  // namespace

void Summarize(const PagedBatch& batch, int units, Stream stream) {
  const Geometry& g = batch.geometry();
  ForStoredType(g, [&]<typename Element>(Element) {
    Launch(SummarizeKernel<Element>, {dim3(units * g.kv_heads), kThreads}, stream, batch);
  });
}

}  // namespace winnow::cuda
