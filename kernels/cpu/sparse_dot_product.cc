#include "kernels/cpu/cpu.h"
#include "kernels/cpu/element.h"

namespace winnow::cpu {

void SparseDotProduct(const SparseDotProductParams& params) {
  ForFloatType(params.dtype, [&]<typename T>() {
#pragma omp parallel for
    for (int64_t entry = 0; entry < params.batch * params.queries * params.picks; ++entry) {
      const int64_t row = entry / params.picks;
      const int64_t key = row / params.queries * params.keys + params.indices[entry];
      const T* q = static_cast<const T*>(params.q) + row * params.dim;
      const T* k = static_cast<const T*>(params.k) + key * params.dim;
      Wide<T> sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t c = 0; c < params.dim; ++c) {
        sum += static_cast<Wide<T>>(q[c]) * static_cast<Wide<T>>(k[c]);
      }
      static_cast<T*>(params.products)[entry] = static_cast<T>(sum);
    }
  });
}

}  // namespace winnow::cpu
