#pragma once

#include <algorithm>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/descriptor.h"
#include "server/cache/hot_page.h"
#include "server/cache/page_table.h"

namespace winnow {

// What all the layers of a cache's sequences have in common.
struct Layout {
  Geometry geometry;
  int layers = 0;
  int window = 0;  // 0 for none.
  int rollback = 0;
  // If above 0, KV pages are in host memory, and the device keeps this many tokens per head.
  int hot_tokens = 0;

  bool operator==(const Layout&) const = default;

  // The tokens seen by the last of `context` tokens.
  Range View(int context) const {
    return {window > 0 ? std::max(0, context - window) : 0, context};
  }
  // Where a tenant's pages of this layout lie.
  PagePool PoolIn(const Memory& memory) const {
    const Account& kv = hot_tokens > 0 ? memory.host : memory.device;
    return PagePool::Packed(geometry, kv.arena().memory(), memory.device.arena().memory());
  }
};

// The pages of one layer of one sequence. A copy is a fork.
//
// The representations of a page's keys have a page of their own. That lets them stay on the device
// when keys and values do not.
class Layer {
 public:
  struct Reservation {
    int tokens = 0;
    PageTable::Reservation kv;
    PageTable::Reservation representations;
    HotPage hot;  // Empty if the present one will do.
  };

  Layer() = default;
  // As if a window had freed this many tokens, a multiple of kMaxBlockSize.
  Layer(const Layout& layout, int start)
      : kv_(start / layout.geometry.page_tokens),
        representations_(start / layout.geometry.page_tokens),
        length_(start),
        first_stored_(start) {}

  absl::StatusOr<Reservation> Reserve(const Layout& layout, Memory& memory,
                                      ReservedPages& reserved_pages, int tokens) const;
  // The reserved pages with which all writes to these tokens succeed, even after so many more
  // forks. They start at its length, or where it may be truncated to.
  ReservedPages::Counts CountWrites(const Layout& layout, Memory& memory, Range tokens,
                                    int forks) const;
  // Lengthens the layer. The device must then make the changes, and write the tokens.
  void Commit(Reservation reservation, PendingChanges& changes);

  // Does nothing to a layer that is no longer than this already.
  void Truncate(const Layout& layout, int length, ReservedPages& reserved_pages);
  // The least length above zero whose window is still stored.
  int ShortestTruncation(const Layout& layout) const;

  // Frees the pages that the window has left behind, keeping the view of `context` tokens.
  void Slide(const Layout& layout, int context);

  int length() const { return length_; }
  // The first token that is still stored. It starts a page.
  int first_stored() const { return first_stored_; }
  // The first token of the last pages that it shares with nobody, or else its length.
  int FirstUnshared(const Layout& layout) const;
  // Of a copy.
  int64_t host_bytes() const { return kv_.host_bytes() + representations_.host_bytes(); }
  const PageTable& kv() const { return kv_; }
  const PageTable& representations() const { return representations_; }
  // Its tables, for a launch whose tables count from the start of this memory.
  Descriptor Describe(const Layout& layout, const Memory& memory) const;
  HotPage& hot() { return hot_; }

  // From this position on, keys are sketched with this version of the channel scales. If that is a
  // new one, the sketches before it are outdated.
  void UseScales(uint64_t version, int position);
  // Returns the positions of up to this many of the outdated groups, which the caller must sketch.
  Range TakeOutdated(int64_t most_groups);
  bool outdated() const { return outdated_until_ > first_stored_; }

 private:
  PageTable kv_;
  PageTable representations_;
  HotPage hot_;
  int length_ = 0;
  int first_stored_ = 0;
  uint64_t scales_version_ = 0;
  int outdated_until_ = 0;  // It starts a group.
};

}  // namespace winnow
