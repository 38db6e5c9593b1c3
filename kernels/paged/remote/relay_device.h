#pragma once

#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/paged/remote/mailbox.h"

namespace winnow::paged::remote {

// What one relay needs of a GPU. Only the callers' threads use it, since a call of CUDA from the
// relay's own thread could wait for the very stream that waits for that thread. All but
// Synchronize() may be called while a graph is being captured.
class RelayDevice {
 public:
  using Memory = std::shared_ptr<std::byte>;

  virtual ~RelayDevice() = default;

  virtual std::string uuid() const = 0;
  // Host memory that the device finds at the same address.
  virtual absl::StatusOr<Memory> AllocatePinned(int64_t bytes) = 0;
  // Where the device finds this host memory, for as long as that is held.
  virtual absl::StatusOr<Memory> Pin(std::span<std::byte> host) = 0;

  virtual bool IsCapturing(void* stream) const = 0;
  // Enqueues a packing of the batch into a plan's memory, under a number that is new each time.
  virtual absl::Status Fill(const Pieces& batch, Address plan, void* stream) = 0;
  // Enqueues steps 1, 2 and 4 of mailbox.h. One thread at a time may call it.
  virtual absl::Status Enqueue(const Exchange& exchange, void* stream) = 0;
  // Waits for all the device's streams.
  virtual absl::Status Synchronize() = 0;
};

absl::StatusOr<std::unique_ptr<RelayDevice>> OpenGpu(int ordinal);

}  // namespace winnow::paged::remote
