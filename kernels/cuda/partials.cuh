// Merging partial results: of a block's warps, and of a tile's splits.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/numeric.cuh"

namespace winnow::cuda {

// One column's partial results, `stride` floats apart. A warp handles them together.
struct Partials {
  const float* data;
  int64_t stride;
  int count;
  int value_dim;

  // Calls `store(channel, float4)` with the merged values, and returns the log of their mass.
  template <typename Store>
  __device__ float Merge(float sink_logit, const Store& store) const {
    LogSum total;
    if (Lane() == 0) total.Add(sink_logit);
    for (int i = Lane(); i < count; i += 32) total.Add(data[i * stride + value_dim]);
    total = total.OverWarp();
    const float factor = total.sum == 0 ? 0 : 1 / total.sum;

    for (int channel = 4 * Lane(); channel < value_dim; channel += 4 * 32) {
      float4 sum = {};
#pragma unroll 4
      for (int i = 0; i < count; ++i) {
        const float share = __expf(data[i * stride + value_dim] - total.largest) * factor;
        const float4 part = *reinterpret_cast<const float4*>(data + i * stride + channel);
        sum = {sum.x + share * part.x, sum.y + share * part.y, sum.z + share * part.z,
               sum.w + share * part.w};
      }
      store(channel, sum);
    }
    return total.value();
  }

  // Merges them into the column's output.
  template <typename T>
  __device__ void Finish(const Queries& queries, const Tile& tile, int column, int kv_head) const {
    const Query& query = queries.data[tile.query(column, queries.group())];
    const int head = tile.q_head(column, queries.group(), kv_head);
    T* output = reinterpret_cast<T*>(query.output) + int64_t{head} * value_dim;
    const float sink = query.sink_logits == nullptr ? -kInfinity : query.sink_logits[head];
    const float lse = Merge(sink, [&](int channel, float4 x) {
      struct alignas(4 * sizeof(T)) Four {
        T values[4];
      };
      *reinterpret_cast<Four*>(output + channel) = {{T(x.x), T(x.y), T(x.z), T(x.w)}};
    });
    if (Lane() == 0) query.lse[head] = lse;
  }
};

// Where a split leaves a column's partial result.
__device__ inline float* SplitPartial(const AttentionWork& work, const Tile& tile, int split,
                                      int column, int kv_head) {
  const int64_t index = (tile.first_partial + split) * work.shape.geometry.kv_heads + kv_head;
  return work.partials + (index * work.shape.tile_columns() + column) * work.shape.partial_floats();
}

}  // namespace winnow::cuda
