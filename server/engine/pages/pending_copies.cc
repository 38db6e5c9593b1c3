#include "server/engine/pages/pending_copies.h"

#include <algorithm>

namespace winnow {
namespace {

// A GPU gives each copy only a few thread blocks, so a long one is cut up.
constexpr int64_t kLongestCopy = 1 << 20;

}  // namespace

bool PendingCopies::Stage(Launch& launch) {
  while (!left_.empty()) {
    auto& [whole, upload, staged] = left_.front();
    if (launch.allowance <= 0 || !launch.Fits({})) return false;
    winnow::Copy piece = {whole.from == nullptr ? nullptr : whole.from + staged, whole.to + staged,
                          std::min(whole.bytes - staged, kLongestCopy)};
    if (!upload.empty()) {
      piece.bytes = std::min(piece.bytes, 4 * launch.input_room(4));
      if (piece.bytes == 0) return false;
      piece.from = launch.Input(&upload[staged], piece.bytes);
    }
    launch.copies.push_back(piece);
    launch.allowance -= 2 * piece.bytes;
    staged += piece.bytes;
    if (staged == whole.bytes) left_.pop_front();
  }
  return true;
}

}  // namespace winnow
