#include "server/engine/state.h"

#include <ranges>

#include "server/engine/check.h"
#include "winnow/random.h"
#include "winnow/status.h"

namespace winnow {
namespace {

constexpr size_t kIdDigits = 12;

Usage::Tier TierOf(const auto& pool) {
  return {pool.total_bytes(), pool.free_bytes(), pool.pages_in_use()};
}

}  // namespace

SequenceState::SequenceState(std::shared_ptr<CacheState> owner, Clock::time_point now)
    : id(RandomHex(kIdDigits)),
      last_batch(now),
      cache(std::move(owner)),
      layers(cache->layout.layers),
      spares(layers.size()),
      changes(layers.size()) {
  ++cache->sequences;
}

int SequenceState::length() const {
  return std::ranges::max(layers | std::views::transform(&Layer::length));
}

bool SequenceState::Reserve(int length) {
  bool fits = true;
  for (size_t i = 0; i < layers.size(); ++i) {
    spares[i].length = length;
    fits &= spares[i].Fit(layers[i].CountGrowth(cache->layout, cache->memory, length));
  }
  return fits;
}

void SequenceState::Restock(int layer) {
  if (reserved() == 0 || (spares[layer].whole() && layers[layer].length() < reserved())) return;
  spares[layer].Fit(layers[layer].CountGrowth(cache->layout, cache->memory, reserved()));
}

absl::StatusOr<std::shared_ptr<CacheState>> Tenant::FindCache(absl::string_view name) const {
  const auto found = caches.find(name);
  if (found != caches.end()) return found->second;
  return absl::NotFoundError("there is no cache named " + Quote(name));
}

absl::StatusOr<std::shared_ptr<SequenceState>> Tenant::UseSequence(absl::string_view handle,
                                                                   Clock::time_point now) const {
  if (std::shared_ptr<SequenceState> sequence = Use<SequenceState>(handle, now)) return sequence;
  return WithSequenceLost(absl::NotFoundError("sequence lost: " + handles.ExplainLoss(handle)));
}

Usage Tenant::usage() const {
  Usage usage = {.device = TierOf(memory.device),
                 .host = TierOf(memory.host),
                 .caches = std::ssize(caches),
                 .stored = stored};
  for (const auto& [name, cache] : caches) usage.sequences += cache->sequences;
  return usage;
}

State::State(EngineOptions engine_options, Backend& device, Address memory, Address host_memory)
    : options(std::move(engine_options)),
      backend(device),
      arena(std::span(memory, options.memory_bytes)),
      host_arena(std::span(host_memory, options.host_memory_bytes)) {}

Tenant& State::TenantOf(const Identity& identity) {
  std::unique_ptr<Tenant>& own = tenants[identity.tenant];
  if (own == nullptr) {
    own.reset(
        new Tenant{.memory = {{arena, "memory", options.max_tenant_memory_bytes},
                              {host_arena, "host_memory", options.max_tenant_host_memory_bytes}},
                   .handles = HandleTable(boot)});
  }
  return *own;
}

Usage State::usage() const {
  Usage all = {.device = TierOf(arena), .host = TierOf(host_arena), .draining = draining()};
  for (const auto& [name, one] : tenants) {
    const Usage own = one->usage();
    all.caches += own.caches;
    all.sequences += own.sequences;
    all.stored += own.stored;
  }
  return all;
}

}  // namespace winnow
