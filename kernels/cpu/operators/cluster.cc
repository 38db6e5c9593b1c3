#include "kernels/operators/cluster.h"

#include <atomic>

#include "kernels/cpu/operators/run.h"
#include "kernels/cpu/operators/values.h"

namespace winnow::cpu {
namespace {

struct Device {
  static double Load(Values values, int64_t i) { return cpu::Load(values, i); }
  static int CountOnes(uint64_t bits) { return std::popcount(bits); }
  static void Increment(int& count) { ++std::atomic_ref(count); }
};

}  // namespace

void Run(const ClusterParams& params) {
#pragma omp parallel for
  for (int64_t unit = params.units.begin; unit < params.units.end; ++unit) {
    cluster::RunUnit<Device>(params, unit);
  }
}

}  // namespace winnow::cpu
