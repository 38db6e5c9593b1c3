// What the softmax kernels share. A block's threads are [rows, threads of a row]. A row has whole
// warps, or a power of two of lanes.
#pragma once

#include "kernels/cuda/operators/piece.cuh"
#include "kernels/cuda/operators/run.h"

namespace winnow::cuda {

struct Largest {
  template <typename Real>
  static constexpr Real kNeutral = std::numeric_limits<Real>::lowest();
  template <typename Real>
  __device__ static Real Of(Real a, Real b) {
    return fmax(a, b);
  }
};

struct Total {
  template <typename Real>
  static constexpr Real kNeutral = 0;
  template <typename Real>
  __device__ static Real Of(Real a, Real b) {
    return a + b;
  }
};

// A kernel may call this once for each `Fold`.
template <typename Fold, typename Real>
__device__ Real AcrossRow(Real value) {
  __shared__ Real partials[32];
  const auto across_lanes = [&] {
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      if (bit < Threads()) value = Fold::Of(value, __shfl_xor_sync(kWholeWarp, value, bit));
    }
    return value;
  };
  across_lanes();
  if (Threads() <= 32) return value;
  const int warps = Threads() / 32;
  Real* own = partials + threadIdx.y * warps;
  if (Lane() == 0) own[Warp()] = value;
  __syncthreads();
  value = Lane() < warps ? own[Lane()] : Fold::template kNeutral<Real>;
  return across_lanes();
}

// y for a logit, given its row's largest, and the sum of exp(logit - largest).
template <typename Real>
struct Normalizer {
  __device__ Normalizer(Real total, bool is_log)
      : value(total == 0 ? 0
              : is_log   ? log(total)
                         : 1 / total) {}

  // A NaN elsewhere in the row leaves what is masked as it is.
  __device__ Real Share(Real weight) const { return weight == 0 ? 0 : weight * value; }
  __device__ Real LogShare(Real shifted) const {
    return shifted == -kInfinity ? shifted : shifted - value;
  }

  Real value;
};

// One element's part in the gradient.
template <typename Real>
struct Slope {
  Real y;
  Real grad;
  bool is_log;

  __device__ bool masked() const { return y == (is_log ? -kInfinity : 0); }
  __device__ Real term() const { return masked() ? 0 : is_log ? grad : y * grad; }
  // `total` is the sum of the row's terms.
  __device__ Real result(Real total) const {
    return masked() ? 0 : is_log ? grad - Exp(y) * total : y * (grad - total);
  }
};

}  // namespace winnow::cuda
