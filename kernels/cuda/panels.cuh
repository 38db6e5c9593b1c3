// How attention holds rows in shared memory.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/numeric.cuh"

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

// Starts copying a tile's queries, kRows columns after kRows columns, and notes what each can see.
template <int kRows>
__device__ void LoadColumns(const AttentionWork& work, const Tile& tile, int kv_head,
                            Panels<kRows> q, Range* views) {
  const AttentionShape& shape = work.shape;
  const int bytes = shape.geometry.key_bytes();
  for (int column = Thread() / 8; column < shape.tile_columns; column += Threads() / 8) {
    const int source = min(column, tile.columns - 1);
    const Query& query = work.queries.data[tile.query(source, work.queries.group)];
    const std::byte* from =
        query.q + int64_t{tile.q_head(source, work.queries.group, kv_head)} * bytes;
    const Panels<kRows> to = q.from(column / kRows * shape.key_panels());
    for (int chunk = Lane() % 8; chunk < kPanelChunks * shape.key_panels(); chunk += 8) {
      CopyAsync(to.at(column % kRows, chunk), from + 16 * chunk,
                column == source && 16 * chunk < bytes);
    }
    if (Lane() % 8 == 0) views[column] = query.view;
  }
  CommitCopies();
}

}  // namespace winnow::cuda
