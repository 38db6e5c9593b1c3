#include "server/cache/spares.h"

namespace winnow {

absl::StatusOr<Page> Spares::Take(PageKind kind) {
  const auto found = pages_.find(kind);
  if (found == pages_.end() || found->second.empty()) return kind.Allocate();
  Page page = std::move(found->second.back());
  found->second.pop_back();
  whole_ = false;
  return page;
}

bool Spares::Fit(const Counts& wanted) {
  std::erase_if(pages_, [&](const auto& entry) { return !wanted.contains(entry.first); });
  for (auto& [kind, pages] : pages_) pages.resize(std::min(std::ssize(pages), wanted.at(kind)));

  whole_ = true;
  for (const auto& [kind, count] : wanted) {
    std::vector<Page>& pages = pages_[kind];
    // What cannot fit is not even begun.
    bool fits = (count - std::ssize(pages)) * kind.bytes <= kind.account->free_bytes();
    while (fits && std::ssize(pages) < count) {
      absl::StatusOr<Page> page = kind.Allocate();
      fits = page.ok();
      if (fits) pages.push_back(*std::move(page));
    }
    whole_ &= fits;
  }
  return whole_;
}

}  // namespace winnow
