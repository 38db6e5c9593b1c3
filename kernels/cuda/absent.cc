// Takes the place of this directory in a build without nvcc.
#include "kernels/device_kernels.h"

namespace winnow {

absl::StatusOr<const DeviceKernels*> CudaKernels(int /*ordinal*/) {
  return absl::UnimplementedError("this build of Winnow has no CUDA: nvcc was not found");
}

}  // namespace winnow
