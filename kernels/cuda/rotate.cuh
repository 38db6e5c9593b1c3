#pragma once

#include "kernels/cuda/numeric.cuh"
#include "kernels/sketch.h"

namespace winnow::cuda {

// x = R x, by one warp, in shared memory.
__device__ inline void Rotate(float* x, int dim) {
  const Rotation rotation{dim};
  const int width = rotation.width();
  const float norm = 1 / sqrtf(static_cast<float>(width));
  for (int pass = 0; pass < Rotation::kPasses; ++pass) {
    float* part = x + rotation.first_channel(pass);
    __syncwarp();
    for (int i = Lane(); i < width; i += 32) part[i] *= Rotation::Flips(pass, i) ? -norm : norm;
    for (int half = 1; half < width; half *= 2) {
      __syncwarp();
      for (int pair = Lane(); pair < width / 2; pair += 32) {
        const int low = 2 * pair - (pair & (half - 1));
        const float a = part[low];
        const float b = part[low + half];
        part[low] = a + b;
        part[low + half] = a - b;
      }
    }
  }
  __syncwarp();
}

}  // namespace winnow::cuda
