#pragma once

#include <map>
#include <vector>

#include "server/cache/account.h"

namespace winnow {

struct PageKind {
  Account* account;
  int64_t bytes;

  absl::StatusOr<Page> Allocate() const { return account->Allocate(bytes, /*many=*/true); }
  auto operator<=>(const PageKind&) const = default;
};

// Where a layer's new pages come from: those that were set aside for it, and then the pool.
class Spares {
 public:
  using Counts = std::map<PageKind, int64_t>;

  absl::StatusOr<Page> Take(PageKind kind);
  // Gives back what it has beyond these, and takes what it lacks. False if not all of that fits.
  bool Fit(const Counts& wanted);

  // Whether no page has been taken or found lacking since Fit().
  bool whole() const { return whole_; }

  // The layer's length that these are for.
  int length = 0;

 private:
  std::map<PageKind, std::vector<Page>> pages_;
  bool whole_ = true;
};

}  // namespace winnow
