// How attention holds rows in shared memory.
#pragma once

#include "kernels/cuda/primitives/numeric.cuh"
#include "kernels/cuda/tuning.h"

namespace winnow::cuda {

inline constexpr int kPanelChunks = kPanelBytes / 16;

// kRows rows, cut into panels of 128 bytes and filled up with zeros. Within a panel, each row has
// its 16-byte chunks in an order of its own. That keeps ldmatrix free of bank conflicts, and is the
// "128-byte swizzle" that wgmma reads.
template <int kRows>
struct Panels {
  static constexpr int kBytes = kRows * kPanelBytes;

  std::byte* data;

  __device__ Panels from(int panel) const { return {data + panel * kBytes}; }
  __device__ std::byte* at(int row, unsigned chunk) const {
    return data + chunk / kPanelChunks * kBytes + row * kPanelBytes +
           (chunk ^ row) % kPanelChunks * 16;
  }
  template <typename T>
  __device__ Chunk<T>& chunk(int row, int index) const {
    return *reinterpret_cast<Chunk<T>*>(at(row, index));
  }
  template <typename T>
  __device__ T& element(int row, unsigned channel) const {
    return chunk<T>(row, channel / Chunk<T>::kSize).values[channel % Chunk<T>::kSize];
  }
};

}  // namespace winnow::cuda
