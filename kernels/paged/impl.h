// What the library's objects hold.
#pragma once

#include "kernels/device_kernels.h"
#include "winnow/paged.h"

namespace winnow::paged {

struct Pages::Impl {
  PagePool pool;
  int count;
  int device;
  const DeviceKernels* kernels;
};

struct Plan::Impl {
  Pages::Impl pages;  // Those that it was made with. Only their shape and device matter.
  EngineBatch batch;  // Without the tensors.
  bool has_prompts;

  // The most tokens that one query can see, and whether that is more than it may read.
  int longest_view() const;
  bool selects() const { return longest_view() > batch.selector.exact_tokens(); }
  // The most blocks that a query can see, and the most that a selection reads.
  int most_blocks() const;
  int most_selected() const;

  // For a call with this many rows.
  Bounds BoundsFor(int rows) const;
};

// Where the parts of a call's workspace begin, in bytes.
struct WorkspaceLayout {
  WorkspaceLayout(const Plan& plan, const Bounds& bounds, bool with_blocks);

  int list_width;
  int64_t partials = 0;
  int64_t lse;
  int64_t list_indices;
  int64_t list_pages;
  int64_t scoring;
  int64_t end;
};

}  // namespace winnow::paged
