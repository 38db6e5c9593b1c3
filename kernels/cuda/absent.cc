// Takes the place of this directory in a build without nvcc.
#include "kernels/device_kernels.h"
#include "kernels/paged/remote/relay_device.h"

namespace winnow {

absl::StatusOr<const DeviceKernels*> CudaKernels(int /*ordinal*/) {
  return absl::UnimplementedError("this build of Winnow has no CUDA: nvcc was not found");
}

absl::StatusOr<std::unique_ptr<paged::remote::RelayDevice>> paged::remote::OpenGpu(int ordinal) {
  return CudaKernels(ordinal).status();
}

}  // namespace winnow
