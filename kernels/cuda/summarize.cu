// Builds `mean` and `min_max` summaries, a block per unit and head.
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/unit_keys.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 128;
static_assert(8 * kThreads >= kMaxHeadDim);

template <typename Element>
__global__ void __launch_bounds__(kThreads, 8)
    SummarizeKernel(const __grid_constant__ Geometry g, const Unit* units) {
  __shared__ __align__(16) float folded[8 * kThreads];
  ReleaseNext();
  const UnitKeys keys(g, units);
  Address summary = keys.unit.page + g.summary_offset(keys.head, keys.unit.index);
  const auto store = [&](Address row, float identity, const auto& combine, float factor) {
    keys.Fold<Element>(identity, combine, folded, [](int, int, const float*) {});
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

void Summarize(const Geometry& g, std::span<const Unit> units, Stream stream) {
  ForStoredType(g, [&]<typename Element>(Element) {
    Launch(SummarizeKernel<Element>, {dim3(units.size() * g.kv_heads), kThreads}, stream, g,
           units.data());
  });
}

}  // namespace winnow::cuda
