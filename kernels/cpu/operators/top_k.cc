#include <algorithm>

#include "kernels/cpu/operators/run.h"
#include "kernels/cpu/primitives/radix_select.h"
#include "kernels/geometry.h"

namespace winnow::cpu {

void Run(const TopKParams& params) {
  ForFloatType(params.dtype, [&]<typename T>() {
    const auto* scores = static_cast<const T*>(params.scores);
#pragma omp parallel for schedule(guided)
    for (int segment = 0; segment < params.segments; ++segment) {
      const int first = params.offsets[segment];
      const Range results = {params.result_offsets[segment], params.result_offsets[segment + 1]};
      const std::span indices(params.indices + results.begin, results.size());
      ChooseBest(std::span(scores + first, scores + params.offsets[segment + 1]), results.size(),
                 first, indices.data());
      if (params.sorted) {
        std::ranges::sort(indices, {}, [&](int i) { return std::pair(~Rank(scores[i]), i); });
      }
      std::ranges::transform(indices, static_cast<T*>(params.values) + results.begin,
                             [&](int i) { return scores[i]; });
    }
  });
}

}  // namespace winnow::cpu
