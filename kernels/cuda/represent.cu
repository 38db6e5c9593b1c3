// Builds the representations of complete units, a block per unit and head. See docs/selection.md.
#include "kernels/cuda/launch.h"
#include "kernels/cuda/rotate.cuh"

namespace winnow::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;

// The keys of this block's unit and head.
template <typename T>
struct Keys {
  const Geometry& g;
  Unit unit;
  int head;

  __device__ Keys(const Geometry& geometry, const Unit* units)
      : g(geometry), unit(units[blockIdx.x]), head(static_cast<int>(blockIdx.y)) {
    if (head == 0 && threadIdx.x == 0) *unit.table_entry = unit.page;
  }

  __device__ const T* operator[](int i) const {
    return reinterpret_cast<const T*>(g.key(unit.pages, head, unit.index * g.unit_tokens() + i));
  }

  struct Statistics {
    float mean = 0;
    float low = kInfinity;
    float high = -kInfinity;
  };

  __device__ Statistics Of(int channel) const {
    Statistics result;
    // Any 16 keys from a multiple of 16 lie in one page.
    for (int first = 0; first < g.unit_tokens(); first += 16) {
      const T* column = (*this)[first] + channel;
#pragma unroll
      for (int i = 0; i < 16; ++i, column += g.head_dim) {
        const auto x = static_cast<float>(*column);
        result = {result.mean + x, fminf(result.low, x), fmaxf(result.high, x)};
      }
    }
    result.mean /= static_cast<float>(g.unit_tokens());
    return result;
  }
};

template <typename T>
__global__ void Summarize(Geometry g, const Unit* units) {
  const Keys<T> keys(g, units);
  auto* summary =
      reinterpret_cast<T*>(keys.unit.page + g.summary_offset(keys.head, keys.unit.index));
  for (int c = static_cast<int>(threadIdx.x); c < g.head_dim; c += kThreads) {
    const auto [mean, low, high] = keys.Of(c);
    if (g.representation == Representation::kMean) {
      summary[c] = static_cast<T>(mean);
    } else {
      summary[c] = static_cast<T>(low);
      summary[g.head_dim + c] = static_cast<T>(high);
    }
  }
}

// What one unit of a code is worth, if the largest of the values is to get `limit`.
__device__ float StepFor(const float* values, int count, int limit) {
  float largest = 0;
  for (int i = Lane(); i < count; i += 32) largest = fmaxf(largest, fabsf(values[i]));
  return LaneMax(largest) / static_cast<float>(limit);
}

template <typename T>
__global__ void Sketch(Geometry g, const Unit* units) {
  __shared__ float mean[kMaxHeadDim];
  __shared__ float residuals[kWarps][kMaxHeadDim];
  __shared__ float magnitudes[kGroupTokens];
  const Keys<T> keys(g, units);
  const SketchLayout layout = g.sketch();
  const int thread = static_cast<int>(threadIdx.x);
  const int group = keys.unit.index % SketchLayout::kGroups;
  const int first_key = group * kGroupTokens;
  Address span = keys.unit.page + g.span_offset(keys.head);

  // The mean, rounded to 8 bits.
  for (int c = thread; c < g.head_dim; c += kThreads) mean[c] = keys.Of(c).mean;
  __syncthreads();
  const float mean_step = StepFor(mean, g.head_dim, kMeanLimit);
  __syncthreads();
  for (int c = thread; c < 32 * layout.words; c += kThreads) {
    const int code = c < g.head_dim ? Quantize(mean[c], mean_step, kMeanLimit) : 0;
    span[layout.mean_offset(group) + c] = static_cast<std::byte>(code);
    mean[c] = mean_step * static_cast<float>(code);
  }
  __syncthreads();

  // A warp per key: rotate its residual, and keep the signs and one magnitude.
  float* residual = residuals[Warp()];
  for (int i = Warp(); i < kGroupTokens; i += kWarps) {
    const T* key = keys[i];
    for (int c = Lane(); c < g.head_dim; c += 32)
      residual[c] = static_cast<float>(key[c]) - mean[c];
    Rotate(residual, g.head_dim);
    float norm1 = 0;
    float squares = 0;
    for (int word = 0; word < layout.words; ++word) {
      const int c = 32 * word + Lane();
      const float r = c < g.head_dim ? residual[c] : 0;
      norm1 += fabsf(r);
      squares += r * r;
      const uint32_t signs = __ballot_sync(kWholeWarp, r > 0);
      if (Lane() == 0) {
        reinterpret_cast<uint32_t*>(span)[layout.sign_index(first_key + i, word)] = signs;
      }
    }
    norm1 = LaneSum(norm1);
    squares = LaneSum(squares);
    if (Lane() == 0) magnitudes[i] = norm1 > 0 ? squares / norm1 : 0;
  }
  __syncthreads();

  // The magnitudes, rounded to 8 bits.
  if (thread >= kGroupTokens) return;
  const float magnitude_step = StepFor(magnitudes, kGroupTokens, kMagnitudeLimit);
  span[layout.magnitudes_offset() + first_key + thread] =
      static_cast<std::byte>(Quantize(magnitudes[thread], magnitude_step, kMagnitudeLimit));
  if (thread == 0) {
    auto* steps = reinterpret_cast<SketchLayout::Steps*>(span + layout.steps_offset());
    steps[group] = {mean_step, magnitude_step};
  }
}

}  // namespace

void Represent(const Geometry& g, std::span<const Unit> units, cudaStream_t stream) {
  ForCacheType(g.dtype, [&]<typename T>(T) {
    const auto kernel = g.sketched() ? Sketch<T> : Summarize<T>;
    kernel<<<dim3(units.size(), g.kv_heads), kThreads, 0, stream>>>(g, units.data());
  });
}

}  // namespace winnow::cuda
