// The GPU, as the rig's two halves share it.
#pragma once

#include <cstdlib>
#include <iostream>
#include <utility>

#include "kernels/cuda/operators/run.h"
#include "kernels/cuda/step_queue.h"

namespace winnow {

inline void OrDie(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << '\n';
  std::abort();
}

template <typename T>
T OrDie(absl::StatusOr<T> result) {
  OrDie(result.status());
  return *std::move(result);
}

class Device {
 public:
  Device() { cudaMemset(first_page_.get(), 0, sizeof(int)); }

  Backend& backend() { return *backend_; }
  cuda::Target On(void* stream) const { return {static_cast<cudaStream_t>(stream), limits_}; }

  template <typename T = std::byte>
  T* Scratch(int64_t count) {
    const int64_t first = std::exchange(used_, RoundUp(used_ + count * int64_t{sizeof(T)}, 16));
    if (used_ > kBytes) OrDie(absl::ResourceExhaustedError("the rig is out of scratch"));
    return reinterpret_cast<T*>(scratch_.get() + first);
  }

  double TimeCold(const StepParams& params) {
    // Reading other memory empties the L2 cache, and lets the host enqueue all that follows.
    constexpr int64_t kWidth = 1 << 18;
    cuda::Run(
        BlockMeansParams{DType::kFloat32, other_.get(), reinterpret_cast<int*>(first_page_.get()),
                         Scratch<float>(kWidth), 1, kBytes / 4 / kWidth, kWidth},
        On(steps_->stream()));
    used_ = 0;
    steps_->Start(params);
    while (true) {
      if (const std::optional<double> seconds = steps_->Collect()) return *seconds;
      const cudaError_t error = cudaGetLastError();
      if (error == cudaSuccess || error == cudaErrorNotReady) continue;
      OrDie(absl::InternalError(cudaGetErrorString(error)));
    }
  }

 private:
  static constexpr int64_t kBytes = 1 << 30;

  std::unique_ptr<Backend> backend_ = OrDie(CreateCudaBackend(0));
  cuda::DeviceLimits limits_ = cuda::LimitsOf(0);
  std::unique_ptr<cuda::StepQueue> steps_ = OrDie(cuda::StepQueue::Create(*backend_, limits_));
  Buffer first_page_ = OrDie(backend_->Allocate(sizeof(int)));
  Buffer scratch_ = OrDie(backend_->Allocate(kBytes));
  Buffer other_ = OrDie(backend_->Allocate(kBytes));
  int64_t used_ = 0;
};

inline Device& TheDevice() {
  static auto* device = new Device;
  return *device;
}

}  // namespace winnow
