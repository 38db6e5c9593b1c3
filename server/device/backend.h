#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "server/device/launch_params.h"

namespace winnow {

using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Memory that crosses between host and device. On the CPU both sides are the same bytes.
struct MirroredBuffer {
  Buffer host;
  Buffer device;
};

// A device that runs Winnow's operations, in the order given. Their memory must stay valid until
// they are known to be done. One thread at a time may use a back end.
class Backend {
 public:
  // One launch computes while the next is uploaded.
  static constexpr int kLaunchesInFlight = 2;

  virtual ~Backend() = default;

  // "cpu" or "cuda:N".
  virtual std::string device() const = 0;
  // Such as "NVIDIA H200".
  virtual std::string device_name() const = 0;
  // The bytes that tell its GPU from all others, or none.
  virtual std::string gpu_uuid() const { return ""; }

  // Attending with this many query heads takes it about twice as long as reading the keys does.
  virtual int heads_per_pass() const = 0;

  // For start-up only. The memory is aligned to 256 bytes.
  virtual absl::StatusOr<Buffer> Allocate(size_t bytes) = 0;
  // Host memory that kernels can use, at the same address.
  virtual absl::StatusOr<Buffer> AllocateHost(size_t bytes) = 0;
  virtual absl::StatusOr<MirroredBuffer> AllocateMirrored(size_t bytes) = 0;

  // Lets launches transfer to and from this host memory, at the address returned, for as long as
  // that is held. Any thread may call this at any time.
  virtual absl::StatusOr<Buffer> Pin(std::span<std::byte> host) = 0;

  // Launches. The lists are not needed once Start() returns. After an error the back end is
  // unusable.
  virtual absl::Status Start(const LaunchParams& params) = 0;
  // If the oldest launch in flight is done, the seconds from its uploads to its downloads.
  virtual absl::StatusOr<std::optional<double>> Collect() = 0;
};

std::unique_ptr<Backend> CreateCpuBackend();

// Fails if there is no such GPU, no driver, or no CUDA in this build.
absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(int ordinal);

}  // namespace winnow
