// x times a block-sparse matrix. A line's blocks are taken as one dense strip, whose columns say
// where in x to look. So blocks of every size go through the same tile.
#include "kernels/cuda/operators/block_tile.cuh"
#include "kernels/cuda/operators/run.h"
#include "kernels/cuda/primitives/overlap.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kStages = 2;
constexpr int kFewRows = 8;

template <typename T, bool kFlipped>
struct Strip {
  using Stage = BlockStage<T, kFlipped>;

  __device__ explicit Strip(const BlockMatmulParams& params) : p(params) {
    const unsigned parts = CeilDiv(p.block_outputs, Stage::kOutputs);
    const unsigned tile = p.tiles.begin + blockIdx.x / parts;
    line = p.pattern.rows[tile % p.lines];
    first_row = int64_t{tile / p.lines} * Stage::kRows;
    rows = static_cast<int>(min(int64_t{Stage::kRows}, p.rows - first_row));
    first_output = blockIdx.x % parts * Stage::kOutputs;
    outputs = min(Stage::kOutputs, p.block_outputs);
    y = static_cast<T*>(p.y) + first_row * p.outputs() + tile % p.lines * p.block_outputs +
        first_output;
  }

  __device__ int depth() const { return line.count * p.block_inputs; }
  // Block sizes are powers of two.
  __device__ int block_of(int input) const { return input >> (__ffs(p.block_inputs) - 1); }
  __device__ int within(int input) const { return input & (p.block_inputs - 1); }

  // Starts copying the inputs from `first` on.
  __device__ void Load(int first, Stage stage) const {
    const int chunk = Thread() % kPanelChunks;
    if (const int input = first + chunk * Stage::kSize; input < depth()) {
      const T* x = static_cast<const T*>(p.x) + first_row * p.inputs +
                   p.pattern.column(line, block_of(input)) * p.block_inputs + within(input);
#pragma unroll
      for (int i = 0; i < Stage::kRows; i += kThreads / kPanelChunks) {
        const int row = i + Thread() / kPanelChunks;
        if (row < rows) CopyAsync(stage.x(row, chunk), x + int64_t{row} * p.inputs);
      }
    }
#pragma unroll
    for (int i = 0; i < Stage::kOutputs * kPanelChunks; i += kThreads) {
      const int at = (i + Thread()) * Stage::kSize;
      const int output = kFlipped ? at % Stage::kOutputs : at / Stage::kDepth;
      const int input = kFlipped ? at / Stage::kOutputs : at % Stage::kDepth;
      if (output >= outputs || first + input >= depth()) continue;
      const int64_t slot = p.pattern.entry(line, block_of(first + input));
      const int offset = kFlipped
                             ? within(first + input) * p.block_outputs + first_output + output
                             : (first_output + output) * p.block_inputs + within(first + input);
      CopyAsync(stage.weights(output, input),
                static_cast<const T*>(p.blocks) + slot * p.block_inputs * p.block_outputs + offset);
    }
    CommitCopies();
  }

  const BlockMatmulParams& p;
  Row line;
  int64_t first_row;
  int rows;
  int first_output;  // Within a block.
  int outputs;
  T* y;
};

// What is not loaded, past the last row or output, reaches only results that are not stored.
template <typename T, bool kFlipped>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 3)
    Multiply(const __grid_constant__ BlockMatmulParams p) {
  using Stage = BlockStage<T, kFlipped>;
  extern __shared__ __align__(128) std::byte shared[];
  const auto stage = [&](int step) { return Stage{shared + step % kStages * Stage::kBytes}; };
  const Strip<T, kFlipped> strip(p);

  BlockTile<T, kFlipped> tile;
  strip.Load(0, stage(0));
  for (int step = 0, first = 0; first < strip.depth(); ++step, first += Stage::kDepth) {
    strip.Load(first + Stage::kDepth, stage(step + 1));
    AwaitCopies<1>();
    __syncthreads();
    tile.Add(stage(step), min(Stage::kDepth, strip.depth() - first));
    __syncthreads();
  }

  // Results pass through shared memory, to be stored in whole chunks.
  constexpr int kStride = Stage::kOutputs + Stage::kSize;
  constexpr int kChunks = Stage::kOutputs / Stage::kSize;
  static_assert(Stage::kRows * kStride * sizeof(T) <= kStages * Stage::kBytes);
  const auto at = [&](int row, int output) {
    return reinterpret_cast<T*>(shared) + row * kStride + output;
  };
  tile.Store(at);
  __syncthreads();
  const int output = Thread() % kChunks * Stage::kSize;
#pragma unroll 8
  for (int row = Thread() / kChunks; row < strip.rows; row += kThreads / kChunks) {
    if (output >= strip.outputs) break;
    *reinterpret_cast<uint4*>(strip.y + int64_t{row} * p.outputs() + output) =
        Piece<T>::At(at(row, output)).bits;
  }
}

}  // namespace

void Run(const BlockMatmulParams& params, const Target& on) {
  if (params.rows <= kFewRows) return MultiplyFewRows(params, on);
  if (MultiplyResidentRows(params, on)) return;
  ForFloatType(params.dtype, [&]<typename T>(T) {
    using Stage = BlockStage<T, false>;
    const dim3 blocks(params.tiles.size() * CeilDiv(params.block_outputs, Stage::kOutputs));
    Launch(params.flipped ? Multiply<T, true> : Multiply<T, false>,
           {blocks, kThreads, kStages * Stage::kBytes}, {on.stream, /*overlap=*/false}, params);
  });
}

}  // namespace winnow::cuda
