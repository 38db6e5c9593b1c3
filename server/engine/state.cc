#include "server/engine/state.h"

#include "server/engine/check.h"
#include "winnow/status.h"

namespace winnow {

absl::StatusOr<std::shared_ptr<Cache>> State::FindCache(const std::string& name) const {
  const auto found = caches.find(name);
  if (found == caches.end()) return absl::NotFoundError("there is no cache named " + Quote(name));
  return found->second;
}

absl::StatusOr<std::shared_ptr<Sequence>> State::UseSequence(const std::string& handle) const {
  std::shared_ptr<Sequence> sequence = Use<Sequence>(handle);
  if (sequence == nullptr) {
    return WithSequenceLost(absl::NotFoundError("sequence lost: " + handles.ExplainLoss(handle)));
  }
  return sequence;
}

Usage State::usage() const {
  Usage usage = {.total_bytes = arena.total_bytes(),
                 .free_bytes = arena.free_bytes(),
                 .pages = arena.pages_in_use() + host_arena.pages_in_use(),
                 .caches = std::ssize(caches),
                 .sequences = 0,
                 .stored = stored,
                 .host_total_bytes = host_arena.total_bytes(),
                 .host_free_bytes = host_arena.free_bytes()};
  for (const auto& [name, cache] : caches) usage.sequences += cache->sequences;
  return usage;
}

}  // namespace winnow
