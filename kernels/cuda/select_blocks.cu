// Fills read lists with the best blocks, a thread block per query token and KV head.
#include "kernels/cuda/launch.h"
#include "kernels/cuda/radix_select.cuh"

namespace winnow::cuda {
namespace {

__global__ void __launch_bounds__(kSelectThreads) SelectKernel(Queries queries) {
  const Query query = queries.data[blockIdx.y];
  const int head = static_cast<int>(blockIdx.x);
  const Range blocks = query.scoring.blocks;
  const ReadList list = query.list;
  const int64_t row = int64_t{head} * list.width;
  ChooseBest(query.scoring.scores + int64_t{head} * blocks.size(), blocks.size(), list.width,
             [&](int slot, int index) { list.indices[row + slot] = blocks.begin + index; });

  // Apart from the choosing, so that all the table's entries are fetched at once.
  for (int slot = static_cast<int>(threadIdx.x); slot < list.width; slot += kSelectThreads) {
    list.addresses[row + slot] =
        query.pages[list.indices[row + slot]] + queries.geometry.head_offset(head);
  }
}

}  // namespace

void SelectBlocks(const Queries& queries, cudaStream_t stream) {
  const dim3 grid(queries.geometry.kv_heads, queries.count);
  SelectKernel<<<grid, kSelectThreads, 0, stream>>>(queries);
}

}  // namespace winnow::cuda
