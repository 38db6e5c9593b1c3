// A few rows times a block-sparse matrix. That is all latency, so the matrix is spread over as many
// threads as possible: a block takes 8 outputs of one row.
#include "kernels/cuda/operators/piece.cuh"
#include "kernels/cuda/operators/run.h"

namespace winnow::cuda {
namespace {

constexpr int kOutputs = 8;
constexpr int kThreads = 256;
constexpr int kLoads = 16;  // In flight, per thread.

template <typename T>
__global__ void __launch_bounds__(kThreads) Multiply(const BlockMatmulParams p) {
  __shared__ Wide<T> partials[kOutputs][kThreads / kOutputs + 1];
  const int first = p.tiles.begin * p.block_outputs + blockIdx.x * kOutputs;
  const Row line = p.pattern.rows[first / p.block_outputs];
  const T* x = static_cast<const T*>(p.x) + int64_t{blockIdx.y} * p.inputs;

  // Neighbouring threads read neighbouring weights.
  const int own = p.flipped ? Thread() % kOutputs : Warp();
  const int lane = p.flipped ? Thread() / kOutputs : Lane();
  const int output = (first + own) & (p.block_outputs - 1);
  const int shift = __ffs(p.block_inputs) - 1;
  const int depth = line.count << shift;
  Wide<T> sum = 0;
  for (int base = lane; base < depth; base += kLoads * 32) {
    T left[kLoads];
    T right[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int at = min(base + 32 * i, depth - 1);
      const int input = at & (p.block_inputs - 1);
      const int64_t slot = p.pattern.entries[line.first_slot + (at >> shift)];
      left[i] = x[(p.pattern.column(line, at >> shift) << shift) + input];
      right[i] = static_cast<const T*>(p.blocks)[(slot * p.block_outputs << shift) +
                                                 (p.flipped ? input * p.block_outputs + output
                                                            : (output << shift) + input)];
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (base + 32 * i < depth) sum += static_cast<Wide<T>>(left[i]) * static_cast<Wide<T>>(right[i]);
    }
  }

  static_assert(kThreads == 32 * kOutputs);
  partials[own][lane] = sum;
  __syncthreads();
  sum = LaneSum(partials[Warp()][Lane()]);
  if (Lane() > 0) return;
  static_cast<T*>(p.y)[int64_t{blockIdx.y} * p.outputs() + first + Warp()] = static_cast<T>(sum);
}

}  // namespace

void MultiplyFewRows(const BlockMatmulParams& params, const Target& on) {
  const dim3 blocks(params.tiles.size() * params.block_outputs / kOutputs, params.rows);
  ForFloatType(params.dtype,
               [&]<typename T>(T) { Multiply<T><<<blocks, kThreads, 0, on.stream>>>(params); });
}

}  // namespace winnow::cuda
