#pragma once

#include "kernels/cuda/primitives/numeric.cuh"
#include "kernels/paged_batch.h"

namespace winnow::cuda {

struct WarpSearch {
  template <typename Predicate>
  __device__ static int Last(int count, const Predicate& holds) {
    return FindLast(count, holds);
  }
};

// As Find, by a whole warp. Among 32 runs that takes one load in place of five.
using WarpFind = Finder<WarpSearch>;

}  // namespace winnow::cuda
