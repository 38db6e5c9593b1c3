#include "server/cache/layer.h"

#include <utility>

#include "winnow/status_macros.h"

namespace winnow {
namespace {

PageKind KvPage(const Layout& layout, Memory& memory) {
  return {layout.hot_tokens > 0 ? &memory.host : &memory.device, layout.geometry.kv_page_bytes()};
}

PageKind RepresentationPage(const Layout& layout, Memory& memory) {
  return {&memory.device, layout.geometry.representation_page_bytes()};
}

// The indices of the pages that a write of these tokens changes.
Range KvPages(const Geometry& g, Range tokens) {
  return {tokens.begin / g.page_tokens, CeilDiv(tokens.end, g.page_tokens)};
}

Range RepresentationPages(const Geometry& g, Range tokens) {
  return {tokens.begin / g.page_tokens, CeilDiv(tokens.end / g.unit_tokens(), g.page_units())};
}

int HotTokensFor(const Layout& layout, int length) {
  return HotPage::TokensFor(layout.geometry, length, layout.hot_tokens);
}

}  // namespace

absl::StatusOr<Layer::Reservation> Layer::Reserve(const Layout& layout, Memory& memory,
                                                  ReservedPages& reserved_pages, int tokens) const {
  const Geometry& g = layout.geometry;
  const Range added = {length_, length_ + tokens};
  Reservation reservation = {.tokens = tokens};
  if (tokens == 0) return reservation;
  const Range reserved = {0, reserved_pages.length};
  WINNOW_ASSIGN_OR_RETURN(reservation.kv,
                          kv_.Reserve(reserved_pages, KvPage(layout, memory), memory.device,
                                      KvPages(g, added), KvPages(g, reserved).end));
  if (g.UnitsCompletedBy(added).size() > 0) {
    WINNOW_ASSIGN_OR_RETURN(
        reservation.representations,
        representations_.Reserve(reserved_pages, RepresentationPage(layout, memory), memory.device,
                                 RepresentationPages(g, added),
                                 RepresentationPages(g, reserved).end));
  }
  if (const int hot = HotTokensFor(layout, std::max(added.end, reserved_pages.length));
      hot > hot_.tokens()) {
    absl::StatusOr<Page> page = reserved_pages.Take({&memory.device, HotTokens::Bytes(g, hot)});
    // Hot tokens only save time, and a reserved write must not fail.
    if (!page.ok() && added.end > reserved_pages.length) return page.status();
    if (page.ok()) reservation.hot = {*std::move(page), hot};
  }
  return reservation;
}

ReservedPages::Counts Layer::CountWrites(const Layout& layout, Memory& memory, Range tokens,
                                         int forks) const {
  ReservedPages::Counts counts;
  if (tokens.size() <= 0) return counts;
  const Geometry& g = layout.geometry;
  kv_.CountWrites(KvPage(layout, memory), memory.device, KvPages(g, tokens), forks, counts);
  representations_.CountWrites(RepresentationPage(layout, memory), memory.device,
                               RepresentationPages(g, tokens), forks, counts);
  if (const int hot = HotTokensFor(layout, tokens.end); hot > hot_.tokens()) {
    ++counts[{&memory.device, HotTokens::Bytes(g, hot)}];
  }
  return counts;
}

int Layer::FirstUnshared(const Layout& layout) const {
  const int page_tokens = layout.geometry.page_tokens;
  int page = CeilDiv(length_, page_tokens);
  while (page > first_stored_ / page_tokens && !kv_[page - 1].shared()) --page;
  return std::min(page * page_tokens, length_);
}

void Layer::Commit(Reservation reservation, PendingChanges& changes) {
  kv_.Commit(std::move(reservation.kv), changes);
  representations_.Commit(std::move(reservation.representations), changes);
  if (reservation.hot.tokens() > 0) hot_ = std::move(reservation.hot);
  length_ += reservation.tokens;
}

Descriptor Layer::Describe(const Layout& layout, const Memory& memory) const {
  const auto offset = [&](const PageTable& table) {
    const auto* start = reinterpret_cast<const int*>(memory.device.arena().memory().base);
    return table.array() == nullptr ? 0 : table.array() - start;
  };
  return {.kv_table = offset(kv_),
          .representation_table = offset(representations_),
          .window = layout.window};
}

void Layer::Truncate(const Layout& layout, int length, ReservedPages& reserved_pages) {
  if (length >= length_) return;
  // What the kept pages hold past the new end is never read, and is overwritten as the layer grows.
  const Geometry& g = layout.geometry;
  kv_.Truncate(KvPages(g, {0, length}).end, reserved_pages);
  representations_.Truncate(RepresentationPages(g, {0, length}).end, reserved_pages);
  length == 0 ? void(hot_ = {}) : hot_.Truncate(length);
  length_ = length;
  first_stored_ = std::min(first_stored_, length);
  outdated_until_ = std::min(outdated_until_, length / kGroupTokens * kGroupTokens);
}

void Layer::UseScales(uint64_t version, int position) {
  if (std::exchange(scales_version_, version) == version) return;
  outdated_until_ = position / kGroupTokens * kGroupTokens;
}

Range Layer::TakeOutdated(int64_t most_groups) {
  const int end = outdated_until_;
  outdated_until_ =
      static_cast<int>(std::max<int64_t>(first_stored_, end - most_groups * kGroupTokens));
  return {outdated_until_, end};
}

int Layer::ShortestTruncation(const Layout& layout) const {
  return first_stored_ == 0 ? 1 : first_stored_ + layout.window;
}

void Layer::Slide(const Layout& layout, int context) {
  const int needed = layout.View(std::clamp(length_ - layout.rollback, 0, context)).begin;
  first_stored_ = std::max(first_stored_, needed / kMaxBlockSize * kMaxBlockSize);
  static_assert(kMaxBlockSize % kGroupTokens == 0);
  kv_.DropBefore(first_stored_ / layout.geometry.page_tokens);
  representations_.DropBefore(first_stored_ / layout.geometry.page_tokens);
}

}  // namespace winnow
