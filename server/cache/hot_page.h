#pragma once

#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/hot.h"
#include "server/cache/account.h"

namespace winnow {

// A layer's page of hot tokens. Only the device knows what it holds, and the host from which token
// on that is out of date. A copy starts without one, so a fork leaves its parent's alone.
class HotPage {
 public:
  HotPage() = default;
  HotPage(Page page, int tokens) : page_(std::move(page)), tokens_(tokens) {}
  HotPage(const HotPage& /*other*/) {}
  HotPage(HotPage&&) = default;
  HotPage& operator=(HotPage other) noexcept {
    page_ = std::move(other.page_);
    tokens_ = other.tokens_;
    valid_tokens_ = other.valid_tokens_;
    shift_ = other.shift_;
    uses_ = other.uses_;
    return *this;
  }

  // A short layer takes few.
  static int TokensFor(const Geometry& g, int length, int most) {
    return RoundUp(std::min<int>(std::bit_ceil<unsigned>(length), most), 8 * g.block_size);
  }

  int tokens() const { return tokens_; }
  void Truncate(int length) { valid_tokens_ = std::min(valid_tokens_, length); }

  // For a query that is certain to run, on a layer of this length. `shift` is as in HotTokens.
  HotTokens Use(int length, int shift) {
    // Start afresh for entries of another size, and before the clock wraps.
    if (std::exchange(shift_, shift) != shift || uses_ == 1U << 31) uses_ = valid_tokens_ = 0;
    // A block that was partial has to be fetched again.
    const auto valid_entries = static_cast<uint32_t>(std::exchange(valid_tokens_, length) >> shift);
    return {page_.address(), tokens_, shift, valid_entries, ++uses_};
  }

 private:
  Page page_;
  int tokens_ = 0;
  int valid_tokens_ = 0;
  int shift_ = 0;
  uint32_t uses_ = 0;
};

}  // namespace winnow
