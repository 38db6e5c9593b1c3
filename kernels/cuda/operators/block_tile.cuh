// The arithmetic of a block-sparse product: 256 rows by 32 outputs, 128 bytes of inputs at a time.
// Each of four warps takes 64 rows.
#pragma once

#include "kernels/cuda/operators/piece.cuh"
#include "kernels/cuda/primitives/panels.cuh"

namespace winnow::cuda {

template <typename T, bool kFlipped>
struct BlockStage {
  static constexpr int kRows = BlockMatmulParams::kTileRows;
  static constexpr int kOutputs = 32;
  static constexpr int kSize = Piece<T>::kSize;
  static constexpr int kDepth = kPanelChunks * kSize;
  static constexpr int kBytes = Panels<kRows>::kBytes + Panels<kOutputs>::kBytes;

  std::byte* data;

  __device__ std::byte* x(int row, int chunk) const { return Panels<kRows>{data}.at(row, chunk); }
  // The chunk that starts at this weight. It runs along the inputs, or if flipped, the outputs.
  __device__ std::byte* weights(unsigned output, unsigned input) const {
    const unsigned chunk = (kFlipped ? input * kOutputs + output : output * kDepth + input) / kSize;
    return Panels<kOutputs>{data + Panels<kRows>::kBytes}.at(chunk / kPanelChunks,
                                                             chunk % kPanelChunks);
  }
};

// On tensor cores.
template <typename T, bool kFlipped>
struct MmaTile {
  float sums[4][4][4] = {};  // By 16 rows and 8 outputs.

  // Over the stage's first `depth` inputs.
  __device__ void Add(BlockStage<T, kFlipped> stage, int depth) {
#pragma unroll
    for (int k = 0; k < 64; k += 16) {
      if (k >= depth) break;
      uint4 w[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int output = 16 * j + Lane() / 16 * 8;
        w[j] = kFlipped ? LoadFourMatricesTransposed(stage.weights(output, k + Lane() % 16))
                        : LoadFourMatrices(stage.weights(output + Lane() % 8, k + (Lane() & 8)));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 x =
            LoadFourMatrices(stage.x(64 * Warp() + 16 * i + Lane() % 16, k / 8 + Lane() / 16));
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          Mma<T>(x, {w[j].x, w[j].y}, sums[i][2 * j]);
          Mma<T>(x, {w[j].z, w[j].w}, sums[i][2 * j + 1]);
        }
      }
    }
  }

  // `at(row, output)` is where a result goes.
  template <typename At>
  __device__ void Store(const At& at) const {
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const int i = n / 8, j = n / 2 % 4, lower = n % 2;
      T* pair = at(64 * Warp() + 16 * i + 8 * lower + Lane() / 4, 8 * j + Lane() % 4 * 2);
      *reinterpret_cast<uint32_t*>(pair) =
          Pack<T>(sums[i][j][2 * lower], sums[i][j][2 * lower + 1]);
    }
  }
};

// In true float32 or float64, with 8 rows by 8 outputs to a thread.
template <typename T, bool kFlipped>
struct FmaTile {
  static constexpr int kSize = Piece<T>::kSize;

  T sums[8][8] = {};

  // These keep a warp's reads of shared memory in different banks.
  __device__ static int row(int i) { return 64 * Warp() + 8 * i + Lane() / 4; }
  __device__ static int output(int j) {
    return kFlipped ? (j / kSize * 4 + Lane() % 4) * kSize + j % kSize : 4 * j + Lane() % 4;
  }

  __device__ void Add(BlockStage<T, kFlipped> stage, int depth) {
#pragma unroll
    for (int chunk = 0; chunk < kPanelChunks; ++chunk) {
      if (chunk * kSize >= depth) break;
      Piece<T> x[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = Piece<T>::At(stage.x(row(i), chunk));
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        // The n-th chunk of weights starts at this output and input.
        const int j = kFlipped ? n / kSize * kSize : n;
        const int c = kFlipped ? n % kSize : 0;
        const Piece<T> w = Piece<T>::At(stage.weights(output(j), chunk * kSize + c));
#pragma unroll
        for (int e = 0; e < kSize; ++e) {
#pragma unroll
          for (int i = 0; i < 8; ++i)
            sums[i][kFlipped ? j + e : j] += x[i][kFlipped ? c : e] * w[e];
        }
      }
    }
  }

  template <typename At>
  __device__ void Store(const At& at) const {
#pragma unroll
    for (int n = 0; n < 64; ++n) *at(row(n / 8), output(n % 8)) = sums[n / 8][n % 8];
  }
};

template <typename T, bool kFlipped>
using BlockTile = std::conditional_t<sizeof(T) == 2, MmaTile<T, kFlipped>, FmaTile<T, kFlipped>>;

}  // namespace winnow::cuda
