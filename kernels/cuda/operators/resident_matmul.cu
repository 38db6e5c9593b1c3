// x times a block-sparse matrix in 16 bits, where x has many rows and they are short. A block keeps
// whole rows in shared memory, so x is read once. Each warp takes 32 outputs at a time, and brings
// their weights straight to its registers. Every block reads all the weights, so it takes as many
// rows as fit.
#include "kernels/cuda/operators/run.h"
#include "kernels/cuda/primitives/numeric.cuh"
#include "kernels/cuda/primitives/overlap.cuh"

namespace winnow::cuda {
namespace {

constexpr int kWarps = 12;
constexpr int kSide = 32;  // A *square* is so many outputs by so many inputs of a matrix's block.
constexpr int kAhead = 2;  // Squares that a warp has in flight.
constexpr int kLeastRows = 4096;

// An odd multiple of 64 keeps the banks apart.
constexpr int RowBytes(int inputs) { return 2 * inputs | 64; }

// The weights are the left side of the products, and x the right. An mma sums over inputs, so any
// order of them will do that is the same on both sides: a lane has eight in a row. It has four
// outputs in a row too.
template <typename T, int kRows>
class Outputs {
 public:
  struct Weights {
    uint4 rows[4];
  };

  // `square` has rows of this many inputs.
  __device__ static Weights Load(const T* square, int inputs) {
    Weights weights;
    for (int i = 0; i < 4; ++i) {
      const T* row = square + (Lane() / 4 * 4 + i) * inputs;
      weights.rows[i] = __ldg(reinterpret_cast<const uint4*>(row) + Lane() % 4);
    }
    return weights;
  }

  // The four left sides of a square. Without the XOR by a zero that it cannot see, the compiler
  // would move these registers together again for every product.
  __device__ static Weights Interleave(const Weights& weights, uint32_t zero) {
    Weights sides;
    for (int n = 0; n < 4; ++n) {
      const auto word = [&](int row, int k) {
        return Word(weights.rows[n % 2 * 2 + row], n / 2 * 2 + k) ^ zero;
      };
      sides.rows[n] = {word(0, 0), word(1, 0), word(0, 1), word(1, 1)};
    }
    return sides;
  }

  // `x` points at the square's inputs in the first row.
  __device__ void Add(const Weights& sides, const std::byte* x, int row_bytes) {
    x += Lane() / 4 * row_bytes + Lane() % 4 * 16;
#pragma unroll
    for (int j = 0; j < kRows / 8; ++j) {
      const uint4 b = *reinterpret_cast<const uint4*>(x + 8 * j * row_bytes);
      for (int n = 0; n < 4; ++n) {
        Mma<T>(sides.rows[n], n < 2 ? uint2{b.x, b.y} : uint2{b.z, b.w}, sums_[j][n % 2]);
      }
    }
  }

  __device__ void Store(T* y, int rows, int64_t row_outputs) const {
    const int first = Lane() % 4 * 2;
    y += first * row_outputs + Lane() / 4 * 4;
#pragma unroll
    for (int j = 0; j < kRows / 8; ++j, y += 8 * row_outputs) {
      const auto& [low, high] = sums_[j];
      for (int i = 0; i < 2; ++i) {
        const uint64_t four =
            uint64_t{Pack<T>(high[i], high[i + 2])} << 32 | Pack<T>(low[i], low[i + 2]);
        if (8 * j + first + i < rows) *reinterpret_cast<uint64_t*>(y + i * row_outputs) = four;
      }
    }
  }

 private:
  float sums_[kRows / 8][2][4] = {};
};

// For 32 outputs of a line, from `first_output` on within its blocks.
template <typename T, int kRows>
__device__ void Multiply(const BlockMatmulParams& p, Row line, int first_output, const std::byte* x,
                         Outputs<T, kRows>& outputs) {
  using Weights = typename Outputs<T, kRows>::Weights;
  const int per_block = p.block_inputs / kSide;
#pragma unroll 1
  for (int first = 0; first < line.count * per_block; first += 32) {
    // Each lane looks up one square.
    const int count = min(32, line.count * per_block - first);
    const int own = first + min(Lane(), count - 1);
    const int within = (own & (per_block - 1)) * kSide;
    const int block = own >> (__ffs(per_block) - 1);
    const int input = p.pattern.column(line, block) * p.block_inputs + within;
    const T* square =
        static_cast<const T*>(p.blocks) + within +
        (int64_t{p.pattern.entry(line, block)} * p.block_outputs + first_output) * p.block_inputs;
    Weights ahead[kAhead];
    const auto load = [&](int i, Weights& weights) {
      if (i < count) weights = outputs.Load(FromLane(square, i), p.block_inputs);
    };
#pragma unroll
    for (int n = 0; n < kAhead; ++n) load(n, ahead[n]);
#pragma unroll 1
    for (int i = 0; i < count; i += kAhead) {
#pragma unroll
      for (int n = 0; n < kAhead; ++n) {
        if (i + n >= count) break;
        const auto sides = outputs.Interleave(ahead[n], /*zero=*/p.flipped);
        load(i + n + kAhead, ahead[n]);
        outputs.Add(sides, x + sizeof(T) * __shfl_sync(kWholeWarp, input, i + n),
                    RowBytes(p.inputs));
      }
    }
  }
}

constexpr int kTileRows = BlockMatmulParams::kTileRows;
template <int kRows>
constexpr int kBlocksPerTile = CeilDiv(kTileRows, kRows);

template <typename T, int kRows>
__global__ void __launch_bounds__(32 * kWarps, 1)
    MultiplyKernel(const __grid_constant__ BlockMatmulParams p) {
  extern __shared__ __align__(128) std::byte x[];
  __shared__ int taken;  // Lines differ in length, so a warp takes the next outputs that none has.
  const int64_t round = p.tiles.begin / p.lines + blockIdx.x / kBlocksPerTile<kRows>;
  const int64_t first_row = round * kTileRows + blockIdx.x % kBlocksPerTile<kRows> * kRows;
  const int64_t end_row = min((round + 1) * kTileRows, p.rows);
  if (first_row >= end_row) return;
  const auto rows = static_cast<int>(min(int64_t{kRows}, end_row - first_row));
  const auto edge = [&](int64_t tile) {
    return static_cast<int>(std::clamp<int64_t>(tile - round * p.lines, 0, p.lines)) *
           p.block_outputs;
  };
  const Range own = {edge(p.tiles.begin), edge(p.tiles.end)};

  // What is not loaded, past the last row, reaches only results that are not stored.
  for (int row = Warp(); row < rows; row += kWarps) {
    const T* from = static_cast<const T*>(p.x) + (first_row + row) * p.inputs;
    for (int input = 8 * Lane(); input < p.inputs; input += 8 * 32) {
      CopyAsync(x + row * RowBytes(p.inputs) + sizeof(T) * input, from + input);
    }
  }
  CommitCopies();
  if (Thread() == 0) taken = own.begin + kWarps * kSide;
  AwaitCopies<0>();
  __syncthreads();

#pragma unroll 1
  for (int output = own.begin + UniformWarp() * kSide; output < own.end;) {
    Outputs<T, kRows> outputs;
    const Row line = p.pattern.rows[output >> (__ffs(p.block_outputs) - 1)];
    Multiply(p, line, output & (p.block_outputs - 1), x, outputs);
    outputs.Store(static_cast<T*>(p.y) + first_row * p.outputs() + output, rows, p.outputs());
    output = __shfl_sync(kWholeWarp, Lane() == 0 ? atomicAdd(&taken, kSide) : 0, 0);
  }
}

template <int kRows>
bool MultiplyIfRowsFit(const BlockMatmulParams& params, const Target& on) {
  const int64_t bytes = int64_t{kRows} * (2 * int64_t{params.inputs} + 64);
  if (bytes + 1024 > on.limits.shared_bytes_per_block) return false;
  const int64_t rounds =
      CeilDiv(params.tiles.end, params.lines) - params.tiles.begin / params.lines;
  const Grid grid = {dim3(rounds * kBlocksPerTile<kRows>), 32 * kWarps,
                     kRows * RowBytes(params.inputs), /*needs_l1=*/true};
  ForHalfType(params.dtype, [&]<typename T>(T) {
    Launch(MultiplyKernel<T, kRows>, grid, {on.stream, /*overlap=*/false}, params);
  });
  return true;
}

}  // namespace

bool MultiplyResidentRows(const BlockMatmulParams& params, const Target& on) {
  if (SizeOf(params.dtype) != 2 || params.flipped || params.rows < kLeastRows ||
      std::min(params.block_inputs, params.block_outputs) < kSide ||
      params.outputs() < kWarps * kSide) {
    return false;
  }
  // These are a third and a quarter of a tile.
  return MultiplyIfRowsFit<88>(params, on) || MultiplyIfRowsFit<64>(params, on);
}

}  // namespace winnow::cuda
