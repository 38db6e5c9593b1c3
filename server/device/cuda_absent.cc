// Takes the place of the CUDA back end in a build without nvcc.
#include "server/device/backend.h"

namespace winnow {

absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(int /*ordinal*/) {
  return absl::UnimplementedError("this server was built without CUDA");
}

}  // namespace winnow
