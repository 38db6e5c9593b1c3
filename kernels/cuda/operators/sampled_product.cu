// a' b on a matrix's blocks. A block of threads takes 32 x 32 results, and its warps share out the
// rows. Nothing is read twice within it, so operands go straight to registers.
#include "kernels/cuda/operators/piece.cuh"
#include "kernels/cuda/operators/run.h"

namespace winnow::cuda {
namespace {

constexpr int kTile = 32;
constexpr int kWarps = 8;

// A tile's columns of a or b.
template <typename T>
struct Band {
  const T* data;
  int64_t rows;
  int stride;
  int columns;

  __device__ Piece<T> At(int64_t row, int column) const {
    return row < rows && column < columns ? Piece<T>::At(data + row * stride + column) : Piece<T>{};
  }
};

// A lane's sums[i][j] is the result at (ResultRow(i), 8 * (lane % 4) + j).
template <typename T>
__device__ int ResultRow(int i) {
  const int quad = Lane() / 4;
  return sizeof(T) == 2 ? quad / 2 * 8 + 2 * i + quad % 2 : 4 * quad + i;
}

// Word w of the lanes' chunks makes an 8 x 8 matrix of rows by columns. Tensor cores want it
// transposed, and do not mind that its columns are not neighbours.
template <typename T>
  requires(sizeof(T) == 2)
__device__ void Accumulate(Band<T> a, Band<T> b, float (&sums)[4][8]) {
  float c[2][4][4] = {};
#pragma unroll 4
  for (int64_t first = 16 * Warp(); first < a.rows; first += 16 * kWarps) {
    uint32_t left[2][4];
    uint32_t right[2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = first + 8 * half + Lane() / 4;
      const uint4 of_a = a.At(row, Lane() % 4 * 8).bits;
      const uint4 of_b = b.At(row, Lane() % 4 * 8).bits;
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        left[half][w] = TransposeMatrix(Word(of_a, w));
        right[half][w] = TransposeMatrix(Word(of_b, w));
      }
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int i = n / 4, j = n % 4;
      Mma<T>({left[0][2 * i], left[0][2 * i + 1], left[1][2 * i], left[1][2 * i + 1]},
             {right[0][j], right[1][j]}, c[i][j]);
    }
  }
#pragma unroll
  for (int n = 0; n < 32; ++n) {
    const int i = n / 8, j = n % 8;
    sums[i][j] = c[i / 2][j / 2][i % 2 * 2 + j % 2];
  }
}

template <typename T>
  requires(sizeof(T) > 2)
__device__ void Accumulate(Band<T> a, Band<T> b, T (&sums)[4][8]) {
  constexpr int kSize = Piece<T>::kSize;
#pragma unroll 4
  for (int64_t row = Warp(); row < a.rows; row += kWarps) {
    Piece<T> left[4 / kSize];
    Piece<T> right[8 / kSize];
    for (int i = 0; i < 4; i += kSize) left[i / kSize] = a.At(row, ResultRow<T>(i));
    for (int j = 0; j < 8; j += kSize) right[j / kSize] = b.At(row, Lane() % 4 * 8 + j);
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const int i = n / 8, j = n % 8;
      sums[i][j] += left[i / kSize][i % kSize] * right[j / kSize][j % kSize];
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(32 * kWarps) Sample(const SampledProductParams p) {
  __shared__ Wide<T> tile[kTile][kTile + 1];
  const int64_t slot = p.slots.begin + blockIdx.x;
  const int top = blockIdx.y * kTile;
  const int left = blockIdx.z * kTile;
  const Band<T> a = {static_cast<const T*>(p.a) + p.positions[2 * slot] * p.block_height + top,
                     p.rows, p.height, min(kTile, p.block_height)};
  const Band<T> b = {static_cast<const T*>(p.b) + p.positions[2 * slot + 1] * p.block_width + left,
                     p.rows, p.width, min(kTile, p.block_width)};
  Wide<T> sums[4][8] = {};
  Accumulate(a, b, sums);

  // Warps add theirs in turn, so that the result is the same every time.
  for (int turn = 0; turn < kWarps; ++turn, __syncthreads()) {
    if (turn != Warp()) continue;
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      Wide<T>& result = tile[ResultRow<T>(n / 8)][Lane() % 4 * 8 + n % 8];
      result = (turn == 0 ? 0 : result) + sums[n / 8][n % 8];
    }
  }
  T* block = static_cast<T*>(p.blocks) + (slot * p.block_height + top) * p.block_width + left;
  for (int row = Warp(); row < a.columns && Lane() < b.columns; row += kWarps) {
    block[row * p.block_width + Lane()] = static_cast<T>(tile[row][Lane()]);
  }
}

}  // namespace

void Run(const SampledProductParams& params, const Target& on) {
  const dim3 blocks(params.slots.size(), CeilDiv(params.block_height, kTile),
                    CeilDiv(params.block_width, kTile));
  ForFloatType(params.dtype,
               [&]<typename T>(T) { Sample<T><<<blocks, 32 * kWarps, 0, on.stream>>>(params); });
}

}  // namespace winnow::cuda
