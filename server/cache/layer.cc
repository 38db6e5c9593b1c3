#include "server/cache/layer.h"

#include <utility>

#include "winnow/status_macros.h"

namespace winnow {

absl::StatusOr<Layer::Reservation> Layer::Reserve(const Layout& layout, Arena& arena, Arena& host,
                                                  int tokens) const {
  const Geometry& g = layout.geometry;
  const Range added = {length_, length_ + tokens};
  Reservation reservation = {.tokens = tokens};
  if (tokens > 0) {
    WINNOW_ASSIGN_OR_RETURN(reservation.kv,
                            kv_.Reserve(arena, layout.hot_blocks > 0 ? host : arena, g.page_bytes(),
                                        added.pieces(g.block_size)));
  }
  if (const Range units = layout.UnitsCompletedBy(added); units.size() > 0) {
    WINNOW_ASSIGN_OR_RETURN(reservation.representations,
                            representations_.Reserve(arena, arena, g.representation_page_bytes(),
                                                     units.pieces(g.span_units())));
  }
  const int slots = HotSet::SlotsFor(CeilDiv(added.end, g.block_size), layout.hot_blocks);
  if (tokens > 0 && slots > hot_.slots()) {
    WINNOW_ASSIGN_OR_RETURN(Page page, arena.Allocate(HotBlocks::Bytes(g, slots)));
    reservation.hot = {std::move(page), slots};
  }
  return reservation;
}

void Layer::Commit(Reservation reservation, std::vector<PendingCopy>& copies) {
  kv_.Commit(std::move(reservation.kv), copies);
  representations_.Commit(std::move(reservation.representations), copies);
  if (reservation.hot.slots() > 0) hot_ = std::move(reservation.hot);
  length_ += reservation.tokens;
}

void Layer::Truncate(const Layout& layout, int length) {
  if (length >= length_) return;
  // What the kept pages hold past the new end is never read, and is overwritten as the layer grows.
  const Geometry& g = layout.geometry;
  kv_.Truncate(CeilDiv(length, g.block_size));
  representations_.Truncate(CeilDiv(length / g.unit_tokens(), g.span_units()));
  length == 0 ? void(hot_ = {}) : hot_.Truncate(length);
  length_ = length;
  first_stored_ = std::min(first_stored_, length);
}

int Layer::ShortestTruncation(const Layout& layout) const {
  return first_stored_ == 0 ? 1 : first_stored_ + layout.window;
}

void Layer::Slide(const Layout& layout, int context) {
  const int needed = layout.View(std::clamp(length_ - layout.rollback, 0, context)).begin;
  first_stored_ = std::max(first_stored_, needed / kMaxBlockSize * kMaxBlockSize);
  static_assert(kMaxBlockSize % kGroupTokens == 0);
  kv_.DropBefore(first_stored_ / layout.geometry.block_size);
  representations_.DropBefore(first_stored_ / kSpanTokens);
}

}  // namespace winnow
