// Products with, and onto, a block-sparse matrix.
#include "kernels/cpu/operators/run.h"
#include "kernels/cpu/operators/vectors.h"

namespace winnow::cpu {
namespace {

template <typename T>
void MultiplyTile(const BlockMatmulParams& p, int64_t tile) {
  const int64_t first_row = tile / p.lines * BlockMatmulParams::kTileRows;
  const int64_t rows = std::min<int64_t>(BlockMatmulParams::kTileRows, p.rows - first_row);
  const int width = p.block_outputs;
  const Row line = p.pattern.rows[tile % p.lines];
  std::vector<Wide<T>> sums(rows * width);
  std::vector<Wide<T>> block(p.block_inputs * width);  // [inputs, outputs]

  for (int i = 0; i < line.count; ++i) {
    const T* stored = RowOf<T>(p.blocks, p.pattern.entry(line, i), std::ssize(block));
    for (int at = 0; at < std::ssize(block); ++at) {
      block[at] =
          static_cast<Wide<T>>(stored[p.flipped ? at : at % width * p.block_inputs + at / width]);
    }
    for (int64_t row = 0; row < rows; ++row) {
      const T* x =
          RowOf<T>(p.x, first_row + row, p.inputs) + p.pattern.column(line, i) * p.block_inputs;
      for (int k = 0; k < p.block_inputs; ++k) {
        AddScaled(static_cast<Wide<T>>(x[k]), &block[k * width], width, &sums[row * width]);
      }
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    StoreRow<T>(std::span(sums).subspan(row * width, width), 1, p.y,
                (first_row + row) * p.outputs() + tile % p.lines * width);
  }
}

template <typename T>
void SampleBlock(const SampledProductParams& p, int64_t slot) {
  const int width = p.block_width;
  std::vector<Wide<T>> sums(p.block_height * width);
  std::vector<Wide<T>> right(width);
  for (int64_t row = 0; row < p.rows; ++row) {
    const T* a = RowOf<T>(p.a, row, p.height) + p.positions[2 * slot] * p.block_height;
    const T* b = RowOf<T>(p.b, row, p.width) + p.positions[2 * slot + 1] * width;
    std::transform(b, b + width, right.begin(), [](T x) { return static_cast<Wide<T>>(x); });
    for (int m = 0; m < p.block_height; ++m) {
      AddScaled(static_cast<Wide<T>>(a[m]), right.data(), width, &sums[m * width]);
    }
  }
  StoreRow<T>(sums, 1, p.blocks, slot * std::ssize(sums));
}

}  // namespace

void Run(const BlockMatmulParams& params) {
  ForFloatType(params.dtype, [&]<typename T>() {
#pragma omp parallel for schedule(dynamic)
    for (int64_t tile = params.tiles.begin; tile < params.tiles.end; ++tile) {
      MultiplyTile<T>(params, tile);
    }
  });
}

void Run(const SampledProductParams& params) {
  ForFloatType(params.dtype, [&]<typename T>() {
#pragma omp parallel for
    for (int64_t slot = params.slots.begin; slot < params.slots.end; ++slot) {
      SampleBlock<T>(params, slot);
    }
  });
}

}  // namespace winnow::cpu
