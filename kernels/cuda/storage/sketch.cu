// Builds sketches, a block per group and head. See docs/selection.md.
#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/overlap.cuh"
#include "kernels/cuda/storage/rotate.cuh"
#include "kernels/cuda/storage/store_tokens.cuh"
#include "kernels/cuda/storage/unit_keys.cuh"

namespace winnow::cuda {
namespace {

// Rotating is most of the work. At the usual dims a thread does it for 64 channels of a key, in few
// enough registers that a block fits beside a sampled step's. At any other, kDim is 0, and a warp
// does it in shared memory.
constexpr int ThreadsFor(int dim) { return dim > 0 ? kGroupTokens * dim / 64 : 512; }

// Shared memory holds every key as it is stored, padded to keep the banks apart; or a residual per
// warp. The first is little enough to fit beside attention.
constexpr int RowBytes(const Geometry& g, int dim) {
  return dim > 0 ? g.stored_bytes(dim) + 16 : g.head_dim * int{sizeof(float)};
}
constexpr int RowsFor(int dim) { return dim > 0 ? kGroupTokens : ThreadsFor(dim) / 32; }

__device__ float Magnitude(float squares, float norm1) { return norm1 > 0 ? squares / norm1 : 0; }

// What turns a key into its residual: times `scales`, less `mean`. Both are in shared memory.
struct Center {
  const float* scales;
  const float* mean;
};

// These two store a key's signs, four words apart, and return its magnitude.
template <int kDim>
__device__ float SketchByThreads(const Geometry& g, StoredRow key, Center center, uint32_t* signs) {
  const int first = kDim > 64 ? Lane() / 16 * 64 : 0;
  float r[64];
  WithStoredType(g, [&]<typename Element>(Element) {
#pragma unroll
    for (int c = 0; c < 64; c += 8) {
      float k[8];
      Octet<Element>::At(key, (first + c) / 8).Widen(k);
      for (int i = 0; i < 8; ++i) r[c + i] = Representable(k[i]);
    }
  });
#pragma unroll
  for (int c = 0; c < 64; c += 4) {
    const Chunk<float> a = *reinterpret_cast<const Chunk<float>*>(center.scales + first + c);
    const Chunk<float> m = *reinterpret_cast<const Chunk<float>*>(center.mean + first + c);
    for (int i = 0; i < 4; ++i) r[c + i] = fmaf(r[c + i], a[i], -m[i]);
  }
  const float gain = RotateInRegisters<kDim>(r);
  float norm1 = 0;
  float squares = 0;
#pragma unroll
  for (int word = 0; word < 2; ++word) {
    uint32_t negative = 0;
#pragma unroll
    for (int c = 32 * word + 31; c >= 32 * word; --c) {
      negative = __funnelshift_l(__float_as_uint(r[c]), negative, 1);
      norm1 += fabsf(r[c]);
      squares += r[c] * r[c];
    }
    signs[4 * (first / 32 + word)] = ~negative;
  }
  return Magnitude(LaneSum<16, kDim / 4>(squares), LaneSum<16, kDim / 4>(norm1) * gain);
}

__device__ float SketchByWarp(const Geometry& g, StoredRow key, Center center, float* r,
                              uint32_t* signs) {
  __syncwarp();
  for (int octet = Lane(); octet < g.head_dim / 8; octet += 32) {
    float k[8];
    WithStoredType(g, [&]<typename Element>(Element) { Octet<Element>::At(key, octet).Widen(k); });
    for (int i = 0, c = 8 * octet; i < 8; ++i, ++c)
      r[c] = fmaf(Representable(k[i]), center.scales[c], -center.mean[c]);
  }
  Rotate(r, g.head_dim);
  float norm1 = 0;
  float squares = 0;
  for (int word = 0; word < g.sketch().words; ++word) {
    const int c = 32 * word + Lane();
    const float x = c < g.head_dim ? r[c] : 0;
    norm1 += fabsf(x);
    squares += x * x;
    const uint32_t positive = __ballot_sync(kWholeWarp, x > 0);
    if (Lane() == 0) signs[4 * word] = positive;
  }
  return Magnitude(LaneSum(squares), LaneSum(norm1));
}

// Stores the new tokens of the block's group. The grid's last blocks take a write each instead, and
// store those that complete no group.
__device__ void StoreGroup(const PagedBatch& batch) {
  const Geometry& g = batch.geometry();
  const auto index = static_cast<int>(blockIdx.x / g.kv_heads);
  const int last = index - (static_cast<int>(gridDim.x / g.kv_heads) - batch.write_count);
  if (!batch.sound() || (last < 0 && !UnitKeys::Exist(batch))) return;
  const PlannedWrite& write =
      last >= 0 ? batch.writes[last] : WarpFind::Write(batch, &PlannedWrite::units_before, index);
  const int group = last >= 0 ? write.positions().end / kGroupTokens : write.Unit(g, index);
  const Range positions = write.positions().within(group, kGroupTokens);
  if (!write.attends() || write.stored || positions.size() <= 0) return;
  const PieceRows rows = RowsOf(batch, write, positions, static_cast<int>(blockIdx.x % g.kv_heads));
  // The block has too few threads to ask for all at once in any other way.
  for (int i = Thread(); i < g.token_rows() * positions.size(); i += Threads()) {
    const bool key = i < positions.size();
    const std::byte* row = rows.from(key ? i : i - positions.size(), key);
    for (int byte = 0; byte < (key ? g.key_bytes() : g.value_bytes()); byte += 128)
      PrefetchToL2(row + byte);
  }
  Store<8>(rows);
  __syncthreads();
}

template <int kDim>
__global__ void __launch_bounds__(ThreadsFor(kDim), kDim > 0 ? 640 / ThreadsFor(kDim) : 1)
    SketchKernel(const __grid_constant__ PagedBatch batch, bool stores) {
  constexpr int kThreads = ThreadsFor(kDim);
  constexpr int kWarps = kThreads / 32;
  __shared__ __align__(16) float mean[8 * kThreads];
  __shared__ __align__(16) float scales[kDim > 0 ? kDim : kMaxHeadDim];
  extern __shared__ __align__(16) std::byte rows[];
  __shared__ float magnitudes[kGroupTokens];
  ReleaseNext();
  if (stores) StoreGroup(batch);
  if (!UnitKeys::Exist(batch)) return PassOnPrevious();
  const Geometry& g = batch.geometry();
  const UnitKeys keys(batch);
  const SketchLayout layout = g.sketch();
  Address sketch = keys.representation();
  const auto row = [&](int i) { return rows + i * RowBytes(g, kDim); };

  // The mean, rounded to 8 bits. Until then it is a sum.
  WithStoredType(g, [&]<typename Element>(Element) {
    const auto keep = [&](int key, int index, const Octet<Element>& octet) {
      using Words = typename Octet<Element>::Words;
      if constexpr (kDim > 0) reinterpret_cast<Words*>(row(key))[index] = octet.words;
    };
    keys.Fold<Element>(0, [](float a, float b) { return a + b; }, mean, keep);
  });
  for (int c = Thread(); c < g.head_dim; c += kThreads) mean[c] *= scales[c] = keys.scales()[c];
  __syncthreads();
  const float mean_step = StepFor(mean, g.head_dim, kMeanLimit) / kGroupTokens;
  __syncthreads();
  for (int c = Thread(); c < 32 * layout.words; c += kThreads) {
    const int code = c < g.head_dim ? Quantize(mean[c] / kGroupTokens, mean_step, kMeanLimit) : 0;
    sketch[layout.mean_offset() + c] = static_cast<std::byte>(code);
    mean[c] = mean_step * static_cast<float>(code);
  }
  __syncthreads();

  const auto signs = [&](int i) {
    return reinterpret_cast<uint32_t*>(sketch) + layout.sign_index(i, 0);
  };
  if constexpr (kDim > 0) {
    const int i = kDim > 64 ? 16 * Warp() + Lane() % 16 : Thread();
    const float magnitude =
        SketchByThreads<kDim>(g, {row(i), keys[i].scale, kDim}, {scales, mean}, signs(i));
    if (kDim == 64 || Lane() < 16) magnitudes[i] = magnitude;
  } else {
    for (int i = Warp(); i < kGroupTokens; i += kWarps) {
      auto* residual = reinterpret_cast<float*>(row(Warp()));
      const float magnitude = SketchByWarp(g, keys[i], {scales, mean}, residual, signs(i));
      if (Lane() == 0) magnitudes[i] = magnitude;
    }
  }
  __syncthreads();

  // The magnitudes, rounded to 8 bits.
  if (Thread() >= kGroupTokens) return;
  const float magnitude_step = StepFor(magnitudes, kGroupTokens, kMagnitudeLimit);
  sketch[layout.magnitudes_offset() + Thread()] =
      static_cast<std::byte>(Quantize(magnitudes[Thread()], magnitude_step, kMagnitudeLimit));
  if (Thread() == 0) {
    auto* steps = reinterpret_cast<SketchLayout::Steps*>(sketch + layout.steps_offset());
    *steps = {mean_step, magnitude_step};
  }
  PassOnPrevious();
}

void LaunchSketch(const PagedBatch& batch, int groups, bool stores, Stream stream) {
  const Geometry& g = batch.geometry();
  const int dim = g.head_dim == 128 || g.head_dim == 64 ? g.head_dim : 0;
  Launch(dim == 128  ? SketchKernel<128>
         : dim == 64 ? SketchKernel<64>
                     : SketchKernel<0>,
         {dim3(groups * g.kv_heads), ThreadsFor(dim), RowsFor(dim) * RowBytes(g, dim)}, stream,
         batch, stores);
}

}  // namespace

void Sketch(const PagedBatch& batch, int units, Stream stream) {
  LaunchSketch(batch, units, /*stores=*/false, stream);
}

void StoreAndSketch(const PagedBatch& batch, int units, Stream stream) {
  LaunchSketch(batch, units + batch.write_count, /*stores=*/true, stream.serial());
}

}  // namespace winnow::cuda
