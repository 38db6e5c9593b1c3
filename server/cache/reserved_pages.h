#pragma once

#include <map>
#include <vector>

#include "server/cache/account.h"

namespace winnow {

// Where a layer's new pages come from: those that were set aside for it, and then the pool.
class ReservedPages {
 public:
  using Counts = std::map<PageKind, int64_t>;

  absl::StatusOr<Page> Take(PageKind kind);
  // Takes back a page that the layer has dropped, if it has a reservation and nobody else the page.
  void Keep(Page page);
  // Takes what it lacks of these. False if not all of that fits.
  bool Cover(const Counts& wanted);
  // The same, after giving back what it has beyond them.
  bool Fit(const Counts& wanted);

  // Whether no page has been taken or found lacking since Fit().
  bool whole() const { return whole_; }

  // The layer's length that these are for.
  int length = 0;
  // They also stand in for the layer's shared pages from this token on, which a truncation would
  // drop without freeing them.
  int shared_from = kMaxTokens;

 private:
  std::map<PageKind, std::vector<Page>> pages_;
  bool whole_ = true;
};

}  // namespace winnow
