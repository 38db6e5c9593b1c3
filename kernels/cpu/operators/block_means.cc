#include <algorithm>
#include <array>

#include "kernels/cpu/operators/run.h"
#include "kernels/cpu/operators/values.h"

namespace winnow::cpu {

void Run(const BlockMeansParams& params) {
  constexpr int64_t kColumns = 256;  // Summed together, down a page's rows.
  ForFloatType(params.dtype, [&]<typename T>() {
#pragma omp parallel for collapse(2)
    for (int64_t block = 0; block < params.blocks; ++block) {
      for (int64_t first = 0; first < params.width; first += kColumns) {
        const int64_t columns = std::min(kColumns, params.width - first);
        const T* row = static_cast<const T*>(params.keys) +
                       params.table[block] * params.block_size * params.width + first;
        std::array<Wide<T>, kColumns> sums{};
        for (int64_t i = 0; i < params.block_size; ++i, row += params.width) {
          for (int64_t c = 0; c < columns; ++c) sums[c] += static_cast<Wide<T>>(row[c]);
        }
        T* means = static_cast<T*>(params.means) + block * params.width + first;
        for (int64_t c = 0; c < columns; ++c) {
          means[c] = static_cast<T>(sums[c] / static_cast<Wide<T>>(params.block_size));
        }
      }
    }
  });
}

}  // namespace winnow::cpu
