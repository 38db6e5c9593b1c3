// All that a block of an attention kernel needs to know of its task.
#pragma once

#include "kernels/attention_task.h"
#include "kernels/cuda/primitives/find.cuh"
#include "kernels/cuda/primitives/panels.cuh"

namespace winnow::cuda {

// It lives in shared memory, since the kernels have no registers to spare.
struct BlockTask : AttentionTask {
  int kv_head;
  const int* pages;      // Its list's, or else its table.
  const float* weights;  // Its list's. Null if all are 1.
  KvArrays in_pool;      // Of this head alone.
  KvArrays in_hot_slots;

  // For the `index`th of the batch's tasks times KV heads. By the whole block, which must be done
  // with the previous one.
  __device__ static const BlockTask& Find(const PagedBatch& batch, Width width, int index) {
    __shared__ SharedArray<BlockTask, 1> memory;
    const Geometry& g = batch.geometry();
    if (Warp() == 0) {
      const int kv_head = index % g.kv_heads;
      const QueryRun& run = WarpFind::RunOfTask(batch, width, index / g.kv_heads);
      const AttentionTask task = AttentionTask::Of(batch, run, index / g.kv_heads, kv_head);
      const int nth = task.first_column / batch.tiling.heads_per_kv;
      if (Lane() == 0) {
        *memory.data() = {task,
                          kv_head,
                          task.list.indices != nullptr ? task.list.pages : batch.TablesOf(run).kv,
                          batch.WeightsOf(run, nth, kv_head),
                          batch.pool.kv.OfHead(kv_head),
                          batch.OperandsOf(run).hot.OfHead(g, kv_head)};
      }
    }
    __syncthreads();
    return *memory.data();
  }

  __device__ Column ColumnAt(const PagedBatch& batch, int i) const {
    return Column::Of(batch, run, first_column + i, kv_head);
  }
  __device__ float* PartialAt(const PagedBatch& batch, int i) const {
    return batch.Partial(run, first_column + i, kv_head, split);
  }

  // Starts copying its queries, kRows columns after kRows columns, and notes what each can see.
  template <int kRows>
  __device__ void LoadColumns(const PagedBatch& batch, const AttentionShape& shape, Panels<kRows> q,
                              Range* views) const {
    const int bytes = shape.geometry.key_bytes();
    for (int i = Thread() / 8; i < shape.tile_columns; i += Threads() / 8) {
      const Column column = ColumnAt(batch, min(i, columns - 1));
      const std::byte* from = column.q();
      const Panels<kRows> to = q.from(i / kRows * shape.key_panels());
      for (int chunk = Lane() % 8; chunk < kPanelChunks * shape.key_panels(); chunk += 8) {
        CopyAsync(to.at(i % kRows, chunk), from + 16 * chunk, i < columns && 16 * chunk < bytes);
      }
      if (Lane() % 8 == 0) views[i] = run.View(column.nth);
    }
    CommitCopies();
  }
};

}  // namespace winnow::cuda
