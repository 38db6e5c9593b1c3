// Takes the place of this directory in a build without nvcc.
#include "kernels/backend.h"

namespace winnow {

absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(int /*ordinal*/) {
  return absl::UnimplementedError("this server was built without CUDA");
}

}  // namespace winnow
