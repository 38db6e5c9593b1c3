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
  ChannelScales channel_scales;
  // If they are on a server, only their geometry and their count are here. In a plan, their device
  // is that of its calls.
  std::shared_ptr<RemotePages> remote;
};

struct Plan::Impl {
  Pages::Impl pages;  // Those that it was made with. Only their shape and device matter.
  EngineBatch batch;  // Without the tensors.
  PlanOptions options;
  Address memory;

  // The most tokens that one query can see, and whether that is more than it may read.
  int longest_view() const;
  bool selects() const { return longest_view() > batch.selector.exact_tokens(); }
  // The most tokens that a selection reads, and the most that any query does.
  int most_selected() const { return batch.selector.BudgetFor(longest_view()); }
  int most_read() const { return options.has_prompts ? longest_view() : most_selected(); }
  // The most blocks that so many tokens of one view lie in.
  int BlocksFor(int tokens) const;

  // For a call with this many rows.
  Bounds BoundsFor(int rows) const;
};

// Where the parts of a call's workspace begin, in bytes.
struct WorkspaceLayout {
  WorkspaceLayout(const Plan& plan, const Bounds& bounds, Listing listing);

  int list_width;
  int band_width;
  int64_t partials = 0;
  int64_t lse;
  int64_t list_indices;
  int64_t list_pages;
  int64_t weights;
  int64_t bars;
  int64_t band_groups;
  int64_t band_pages;
  int64_t band_skipped;
  int64_t scoring;
  int64_t end;
};

}  // namespace winnow::paged
