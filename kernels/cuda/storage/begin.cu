// The start of a call. Storing the new tokens and preparing the queries need nothing of each other,
// so one launch does both.
#include "kernels/cuda/primitives/overlap.cuh"
#include "kernels/cuda/selection/prepare_query.cuh"
#include "kernels/cuda/storage/store_tokens.cuh"

namespace winnow::cuda {
namespace {

// The first blocks take a quartet of query heads each, and the rest a piece and a KV head.
__global__ void __launch_bounds__(32 * kPreparingWarps, 4)
    BeginKernel(const __grid_constant__ Round round) {
  // Scoring can fetch representations meanwhile.
  ReleaseNext();
  const int kv_heads = round.batch.geometry().kv_heads;
  const int quartets = CeilDiv(round.batch.tiling.heads_per_kv, 4);
  const auto index = static_cast<int>(blockIdx.x / kv_heads);
  const auto kv_head = static_cast<int>(blockIdx.x % kv_heads);
  if (const int piece = index - round.scratch.tokens.size() * quartets; piece >= 0) {
    return StorePiece(round.batch, piece, kv_head);
  }
  PrepareQuartet(round, round.scratch.tokens.begin + index / quartets, kv_head, index % quartets);
}

}  // namespace

void Begin(const Round& round, int pieces, Stream stream) {
  const Geometry& g = round.batch.geometry();
  const int quartets = round.scratch.tokens.size() * CeilDiv(round.batch.tiling.heads_per_kv, 4);
  const Grid grid = {dim3((quartets + pieces) * g.kv_heads), 32 * kPreparingWarps,
                     kPreparingWarps * g.head_dim * int{sizeof(float)}};
  Launch(BeginKernel, grid, stream.serial(), round);
}

}  // namespace winnow::cuda
