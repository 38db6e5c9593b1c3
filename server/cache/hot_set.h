#pragma once

#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/hot.h"
#include "server/cache/account.h"

namespace winnow {

// A layer's page of hot blocks. Only the device knows what it holds, and the host from which token
// on that is out of date. A copy starts without one, so a fork leaves its parent's alone.
class HotSet {
 public:
  HotSet() = default;
  HotSet(Page page, int slots) : page_(std::move(page)), slots_(slots) {}
  HotSet(const HotSet& /*other*/) {}
  HotSet(HotSet&&) = default;
  HotSet& operator=(HotSet other) noexcept {
    page_ = std::move(other.page_);
    slots_ = other.slots_;
    valid_tokens_ = other.valid_tokens_;
    uses_ = other.uses_;
    return *this;
  }

  // A short layer takes few.
  static int SlotsFor(int blocks, int most) {
    return RoundUp(std::min<int>(std::bit_ceil<unsigned>(blocks), most), 8);
  }

  int slots() const { return slots_; }
  void Truncate(int length) { valid_tokens_ = std::min(valid_tokens_, length); }

  // For a query that is certain to run, on a layer of this length.
  HotBlocks Use(const Geometry& g, int length) {
    // Start afresh before the clock wraps.
    if (uses_ == 1U << 31) uses_ = valid_tokens_ = 0;
    // A block that was partial has to be fetched again.
    const auto valid_blocks =
        static_cast<uint32_t>(std::exchange(valid_tokens_, length) / g.block_size);
    return {page_.address(), slots_, valid_blocks, ++uses_};
  }

 private:
  Page page_;
  int slots_ = 0;
  int valid_tokens_ = 0;
  uint32_t uses_ = 0;
};

}  // namespace winnow
