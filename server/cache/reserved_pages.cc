#include "server/cache/reserved_pages.h"

namespace winnow {

absl::StatusOr<Page> ReservedPages::Take(PageKind kind) {
  const auto found = pages_.find(kind);
  if (found == pages_.end() || found->second.empty()) return kind.account->Allocate(kind.bytes);
  Page page = std::move(found->second.back());
  found->second.pop_back();
  whole_ = false;
  return page;
}

void ReservedPages::Keep(Page page) {
  if (length == 0 || !page || page.shared()) return;
  const PageKind kind = page.kind();
  pages_[kind].push_back(std::move(page));
  whole_ = false;
}

bool ReservedPages::Cover(const Counts& wanted) {
  bool all_fit = true;
  for (const auto& [kind, count] : wanted) {
    std::vector<Page>& pages = pages_[kind];
    // What cannot fit is not even begun.
    bool fits = (count - std::ssize(pages)) * kind.bytes <= kind.account->free_bytes();
    while (fits && std::ssize(pages) < count) {
      absl::StatusOr<Page> page = kind.account->Allocate(kind.bytes);
      fits = page.ok();
      if (fits) pages.push_back(*std::move(page));
    }
    all_fit &= fits;
  }
  return all_fit;
}

bool ReservedPages::Fit(const Counts& wanted) {
  std::erase_if(pages_, [&](const auto& entry) { return !wanted.contains(entry.first); });
  for (auto& [kind, pages] : pages_) pages.resize(std::min(std::ssize(pages), wanted.at(kind)));
  return whole_ = Cover(wanted);
}

}  // namespace winnow
