#include "server/engine/selector.h"

#include <algorithm>

#include "server/cache/layer.h"
#include "server/engine/check.h"

namespace winnow {
namespace {

constexpr int kDefaultBudget = 2048;
constexpr int kDefaultSinks = 16;
constexpr int kDefaultRecent = 64;

}  // namespace

absl::StatusOr<Selector> Selector::Create(const v1::Selection& selection,
                                          const Geometry& geometry) {
  Selector selector;
  selector.block_size_ = geometry.block_size;
  if (selection.dense()) {
    if (selection.has_sinks() || selection.has_recent() || selection.shared() ||
        selection.has_mass()) {
      return Invalid("a dense selection takes no sinks, recent, shared or mass");
    }
    selector.dense_ = true;
    selector.budget_ = Layer::kMaxTokens;
    return selector;
  }

  const int64_t sinks = selection.has_sinks() ? selection.sinks() : kDefaultSinks;
  const int64_t recent = selection.has_recent() ? selection.recent() : kDefaultRecent;
  WINNOW_RETURN_IF_ERROR(CheckRange("selection.sinks", sinks, 0, Layer::kMaxTokens));
  // The keys of an incomplete unit have no representation, so they must always be read.
  WINNOW_RETURN_IF_ERROR(CheckRange("selection.recent", recent,
                                    geometry.sketched() ? kGroupTokens : 0, Layer::kMaxTokens));
  selector.sinks_ = static_cast<int>(sinks);
  selector.recent_ = std::max(1, static_cast<int>(recent));
  selector.shared_ = selection.shared();
  if (selection.has_mass()) {
    selector.mass_ = static_cast<float>(selection.mass());
    if (!(selector.mass_ > 0 && selector.mass_ < 1)) {
      return Invalid("selection.mass is %g, and must be above 0 and below 1", selection.mass());
    }
    if (!geometry.sketched()) return Invalid("selection.mass needs the sketch representation");
  }

  // Enough wherever the blocks' edges fall, so that a budget that works now works at every length.
  const int block = geometry.block_size;
  const int least = RoundUp(selector.sinks_, block) + (selector.recent_ + block - 1) + block;
  if (selection.has_ratio()) {
    if (!(selection.ratio() > 0 && selection.ratio() <= 1)) {
      return Invalid("selection.ratio is %g, and must be above 0 and at most 1", selection.ratio());
    }
    selector.ratio_ = selection.ratio();
    selector.budget_ = least;
    return selector;
  }
  selector.budget_ = selection.has_budget() ? selection.budget() : kDefaultBudget;
  if (selector.budget_ < least) {
    return Invalid(
        "selection.budget is %d, and the minimum is %d: the blocks of %d sinks and %d recent "
        "tokens, and one more block of %d",
        selector.budget_, least, sinks, recent, block);
  }
  return selector;
}

Pick Selector::PickFor(Range view) const {
  const Range blocks = view.pieces(block_size_);
  const int first = std::clamp(CeilDiv(sinks_, block_size_), blocks.begin, blocks.end);
  const Range candidates = {first, std::max(first, (view.end - recent_) / block_size_)};

  const int64_t budget = std::max(budget_, static_cast<int64_t>(ratio_ * view.size()));
  if (view.size() <= budget) return {blocks, candidates, blocks.size(), view.size()};
  // The last block counts for the tokens that it has, and every other in full.
  const int last = view.end - (blocks.end - 1) * block_size_;
  const int others = static_cast<int>(budget - last) / block_size_;
  return {blocks, candidates, others + 1, others * block_size_ + last};
}

}  // namespace winnow
