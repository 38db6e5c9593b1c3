// One launch on the server's device. The lists are in host memory; every pointer in them is the
// device's, and aligned to 16 bytes where it points at q, k, v or an output.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/descriptor.h"
#include "kernels/operators/params.h"

namespace winnow {

struct Copy {
  const std::byte* from;  // Among a launch's `copies`, null stands for zeros.
  Address to;
  int64_t bytes;  // All three are multiples of 4.
};

// A descriptor, and the operands that it will point to on the device.
struct StagedTokens {
  Descriptor descriptor;
  Operands operands;
};

// Consecutive tokens to copy out of one page.
struct PageRead {
  int page;
  Range positions;
  Rows k;
  Rows v;  // Unused with value_in_key.
};

// The most entries that one LaunchParams may hold, in all its lists together.
inline constexpr int kMaxLaunchEntries = 1 << 15;
// And the most query tokens times q_heads.
inline constexpr int kMaxLaunchColumns = 1 << 19;

// And the most uploads, and downloads, which do not count as entries.
inline constexpr int kMaxTransfers = 32;

// The lists take effect in this order. Uploads and downloads have one end in pinned or mirrored
// memory, and their addresses and sizes are multiples of 16.
struct LaunchParams {
  PagePool pool;      // A launch of operations alone has none.
  const int* tables;  // What the descriptors' tables count from.
  int q_heads = 0;
  std::span<std::byte> scoring_scratch;  // It holds any one of the scored tokens.

  std::span<const Copy> uploads;
  std::span<const Copy> copies;  // None overlaps another.
  std::span<const StagedTokens> writes;
  std::span<const StagedTokens> queries;
  std::span<const PageRead> reads;
  std::span<const Operation> operations;
  std::span<const Copy> downloads;
};

}  // namespace winnow
