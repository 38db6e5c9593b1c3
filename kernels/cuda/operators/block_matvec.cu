// A few rows times a block-sparse matrix. That is all latency, so the matrix is spread over as many
// threads as possible: a block takes 8 outputs of one row.
#include "kernels/cuda/operators/piece.cuh"
#include "kernels/cuda/operators/run.h"

namespace winnow::cuda {
namespace {

constexpr int kOutputs = 8;
constexpr int kThreads = 512;
constexpr int kLoads = 2;  // In flight, per thread.

// A piece of weights runs along the inputs, or if flipped, along the outputs.
template <typename T, bool kFlipped>
__global__ void __launch_bounds__(kThreads) Multiply(const BlockMatmulParams p) {
  constexpr int kInputsEach = kFlipped ? 1 : Piece<T>::kSize;
  constexpr int kOutputsEach = kFlipped ? Piece<T>::kSize : 1;
  constexpr int kLanes = kThreads * kOutputsEach / kOutputs;  // That share an output.
  using Inputs = Piece<T, !kFlipped>;
  __shared__ Wide<T> partials[kOutputs][kLanes];

  const int first = p.tiles.begin * p.block_outputs + blockIdx.x * kOutputs;
  const Row line = p.pattern.rows[first >> (__ffs(p.block_outputs) - 1)];
  const T* x = static_cast<const T*>(p.x) + int64_t{blockIdx.y} * p.inputs;
  const int own = Thread() / kLanes * kOutputsEach;
  const int output = (first + own) & (p.block_outputs - 1);
  const int shift = __ffs(p.block_inputs) - 1;
  const int depth = line.count << shift;

  Wide<T> sums[kOutputsEach] = {};
  constexpr int kStride = kLanes * kInputsEach;
  for (int base = Thread() % kLanes * kInputsEach; base < depth; base += kLoads * kStride) {
    Inputs inputs[kLoads];
    Piece<T> weights[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int at = min(base + i * kStride, depth - kInputsEach);
      const int input = at & (p.block_inputs - 1);
      const int64_t slot = p.pattern.entries[line.first_slot + (at >> shift)];
      inputs[i] = Inputs::At(x + (p.pattern.column(line, at >> shift) << shift) + input);
      weights[i] =
          Piece<T>::At(static_cast<const T*>(p.blocks) + (slot * p.block_outputs << shift) +
                       (kFlipped ? input * p.block_outputs + output : (output << shift) + input));
    }
#pragma unroll
    for (int n = 0; n < kLoads * Piece<T>::kSize; ++n) {
      const int i = n / Piece<T>::kSize, c = n % Piece<T>::kSize;
      sums[c % kOutputsEach] += base + i * kStride < depth ? inputs[i][c] * weights[i][c] : 0;
    }
  }

  for (int c = 0; c < kOutputsEach; ++c) partials[own + c][Thread() % kLanes] = sums[c];
  __syncthreads();
  if (Warp() >= kOutputs) return;
  Wide<T> sum = 0;
  for (int lane = 0; lane < kLanes; lane += 32) sum += partials[Warp()][lane + Lane()];
  sum = LaneSum(sum);
  if (Lane() > 0) return;
  static_cast<T*>(p.y)[int64_t{blockIdx.y} * p.outputs() + first + Warp()] = static_cast<T>(sum);
}

}  // namespace

void MultiplyFewRows(const BlockMatmulParams& params, const Target& on) {
  const dim3 blocks(params.tiles.size() * params.block_outputs / kOutputs, params.rows);
  ForFloatType(params.dtype, [&]<typename T>(T) {
    const auto kernel = params.flipped ? Multiply<T, true> : Multiply<T, false>;
    kernel<<<blocks, kThreads, 0, on.stream>>>(params);
  });
}

}  // namespace winnow::cuda
