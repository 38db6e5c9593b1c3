// The kernels with which the server moves bytes. As the library's, they only enqueue work.
#pragma once

#include <array>
#include <span>

#include "kernels/cuda/primitives/stream.h"
#include "server/device/launch_params.h"

namespace winnow::cuda {

// Copies between host and device, which also time the launch that lies between them. Times are the
// device's, in nanoseconds.
struct TransferWork {
  static constexpr int kMaxBlocks = 32;

  std::array<Copy, kMaxTransfers + 1> copies;
  int count;
  uint64_t* ended;  // Raised to the time at which this ends.
  // Downloads only. As a block ends, it stores how long after `since` it began, which is never 0.
  const uint64_t* since;
  uint64_t* reports;  // [kMaxBlocks], in host memory.
};

// Returns its number of blocks.
int Transfer(const TransferWork& work, Stream stream);

// The lists of these two are on the device.
void CopyBytes(std::span<const Copy> copies, Stream stream);
void ReadPages(const PagePool& pool, std::span<const PageRead> reads, Stream stream);

}  // namespace winnow::cuda
