// The kernels of one device. The caller owns all memory, and the stream.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/call.h"
#include "kernels/engine_batch.h"

namespace winnow {

// What a caller wants soonest.
enum class Haste : uint8_t {
  kThread,  // Its thread back, as an engine does that has more to enqueue.
  kResult,  // The result, as the server does, which waits for it.
};

// On a GPU these only enqueue work on `stream`, a cudaStream_t, and can be captured in a graph. On
// the CPU they return when it is done. Any thread may call them.
class DeviceKernels {
 public:
  virtual ~DeviceKernels() = default;

  // For batches in which no sequence has more query tokens than this.
  virtual Tiling ChooseTiling(const Geometry& geometry, int heads_per_kv,
                              int most_tokens) const = 0;

  virtual absl::Status Plan(const EngineBatch& batch, void* stream) const = 0;
  // Appends the batch's writes, and then runs its queries.
  virtual absl::Status Run(const PagedCall& call, void* stream, Haste haste) const = 0;
  virtual absl::Status Copy(const PageCopies& copies, void* stream) const = 0;
};

const DeviceKernels& CpuKernels();
// Fails if there is no such GPU, no driver, or no CUDA in this build.
absl::StatusOr<const DeviceKernels*> CudaKernels(int ordinal);

}  // namespace winnow
