// Rotating and rounding, as keys and queries both need.
#pragma once

#include "kernels/cuda/primitives/numeric.cuh"
#include "kernels/selection/sketch.h"

namespace winnow::cuda {

// What one unit of a code is worth, if the largest of the values is to get `limit`. By one warp.
__device__ inline float StepFor(const float* values, int count, int limit) {
  float largest = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += 4 * 32) {
    for (int i = 0; i < 4; ++i) {
      largest = fmaxf(largest, fabsf(values[min(first + 32 * i + Lane(), count - 1)]));
    }
  }
  // Magnitudes order as their bits do.
  return __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(largest))) /
         static_cast<float>(limit);
}

// One of the sums and differences that make a stage of a Hadamard transform.
__device__ inline void Butterfly(float* x, int pair, int half) {
  const int low = 2 * pair - (pair & (half - 1));
  const float a = x[low];
  const float b = x[low + half];
  x[low] = a + b;
  x[low + half] = a - b;
}

// x = R x, by one warp, in shared memory.
__device__ inline void Rotate(float* x, int dim) {
  const Rotation rotation{dim};
  const int width = rotation.width();
  const float norm = rsqrtf(static_cast<float>(width));
#pragma unroll 1
  for (int pass = 0; pass < Rotation::kPasses; ++pass) {
    float* part = x + rotation.first_channel(pass);
    __syncwarp();
    // The first five stages pair lanes. In the others, a lane has both channels of a pair.
    constexpr int kBatch = 4;
#pragma unroll 1
    for (int batch = 0; batch < width; batch += 32 * kBatch) {
      const int first = batch + Lane();
      float own[kBatch];
      for (int n = 0, i = first; n < kBatch; ++n, i += 32) {
        own[n] = i < width ? part[i] * (Rotation::Flips(pass, i) ? -norm : norm) : 0;
      }
#pragma unroll
      for (int half = 1; half < 32; half *= 2) {
        if (half >= 8 && half >= width) break;
        const float sign = (Lane() & half) == 0 ? 1 : -1;
        for (float& value : own)
          value = fmaf(sign, value, __shfl_xor_sync(kWholeWarp, value, half));
      }
      for (int half = 1; half < kBatch && 32 * half < width; half *= 2) {
        for (int pair = 0; pair < kBatch / 2; ++pair) Butterfly(own, pair, half);
      }
      for (int n = 0, i = first; n < kBatch && i < width; ++n, i += 32) part[i] = own[n];
    }
#pragma unroll 1
    for (int half = 32 * kBatch; half < width; half *= 2) {
#pragma unroll 4
      for (int pair = 0; pair < width / 2; pair += 32) Butterfly(part + Lane(), pair, half);
    }
  }
  __syncwarp();
}

// The same in registers, for 64 or 128 channels, except that x comes out times the gain returned.
// A lane has 64. With 128, the lanes from 16 on have the second halves.
template <int kDim>
__device__ float RotateInRegisters(float (&x)[64]) {
  static_assert((kDim == 64 || kDim == 128) && Rotation::kPasses == 2);
  const float side = kDim == 128 && Lane() >= 16 ? -1 : 1;
#pragma unroll
  for (int pass = 0; pass < Rotation::kPasses; ++pass) {
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      if (Rotation::Flips(pass, i)) x[i] = -x[i];
      if (Rotation::Flips(pass, i) != Rotation::Flips(pass, i + kDim - 64)) x[i] *= side;
    }
#pragma unroll
    for (int half = 1; half < 64; half *= 2) {
#pragma unroll
      for (int pair = 0; pair < 32; ++pair) Butterfly(x, pair, half);
    }
    if constexpr (kDim == 128) {
#pragma unroll
      for (float& own : x) own = fmaf(side, own, __shfl_xor_sync(kWholeWarp, own, 16));
    }
  }
  return kDim;
}

}  // namespace winnow::cuda
