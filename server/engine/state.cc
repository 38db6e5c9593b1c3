#include "server/engine/state.h"

#include <ranges>

#include "server/engine/requests/check.h"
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
      reserved_pages(layers.size()),
      changes(layers.size()) {
  ++cache->sequences;
}

int SequenceState::length() const {
  return std::ranges::max(layers | std::views::transform(&Layer::length));
}

int SequenceState::whole_length() const {
  return std::ranges::min(layers | std::views::transform(&Layer::length));
}

int64_t SequenceState::HostBytes(const Layout& layout) {
  return 2 * sizeof(SequenceState) +
         layout.layers * (sizeof(Layer) + sizeof(ReservedPages) + sizeof(Change));
}

bool SequenceState::FitReservation(int layer) {
  ReservedPages& own = reserved_pages[layer];
  const int length = layers[layer].length();
  const Range tokens = {std::min(length, own.shared_from), own.length};
  const int forks = length < own.length ? 1 : 0;
  return own.Fit(layers[layer].CountWrites(cache->layout, cache->memory, tokens, forks));
}

bool SequenceState::Reserve(int length) {
  bool fits = true;
  for (int i = 0; i < std::ssize(layers); ++i) {
    reserved_pages[i].length = length;
    if (length == 0) reserved_pages[i].shared_from = kMaxTokens;
    fits &= FitReservation(i);
  }
  return fits;
}

void SequenceState::Restock(int layer) {
  if (reserved() == 0 || (reserved_pages[layer].whole() && layers[layer].length() < reserved()))
    return;
  FitReservation(layer);
}

bool SequenceState::PrepareCut(int length) {
  const int page_tokens = cache->layout.geometry.page_tokens;
  const Range dropped = {CeilDiv(length, page_tokens), CeilDiv(reserved(), page_tokens)};
  for (int i = 0; i < std::ssize(layers); ++i) {
    // Pages that are its own come back to it.
    if (layers[i].kv().CountShared(dropped) == 0) continue;
    const auto wanted =
        layers[i].CountWrites(cache->layout, cache->memory, {length, reserved()}, 0);
    if (!reserved_pages[i].Cover(wanted)) return false;
  }
  return true;
}

void SequenceState::Cut(int length) {
  for (int i = 0; i < std::ssize(layers); ++i)
    layers[i].Truncate(cache->layout, length, reserved_pages[i]);
  lineage.Truncate(length);
  Reserve(reserved());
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
                 .stored = stored,
                 .allocated_bytes = allocated_bytes,
                 .compute = compute,
                 .sparse = sparse};
  for (const auto& [name, cache] : caches) usage.sequences += cache->sequences;
  return usage;
}

State::State(EngineOptions engine_options, Backend& device, Address memory, Address host_pool)
    : options(std::move(engine_options)),
      backend(device),
      arena(std::span(memory, options.memory_bytes)),
      host_arena(std::span(host_pool, options.host_memory_bytes)) {}

Tenant& State::TenantOf(const Identity& identity) {
  if (const auto known = tenants.find(identity.tenant); known != tenants.end()) {
    known->second->identity.sole_tenant = identity.sole_tenant;
    return *known->second;
  }
  absl::MutexLock lock(&adding_tenant);
  std::unique_ptr<Tenant>& own = tenants[identity.tenant];
  own.reset(
      new Tenant{.identity = identity,
                 .memory = {{arena, "memory", options.max_tenant_memory_bytes},
                            {host_arena, "host_memory", options.max_tenant_host_memory_bytes}},
                 .handles = HandleTable(boot)});
  return *own;
}

std::vector<int> State::Renew(const Identity& caller, std::span<const absl::string_view> handles) {
  absl::ReleasableMutexLock lock(&adding_tenant);
  const auto found = tenants.find(caller.tenant);
  Tenant* tenant = found == tenants.end() ? nullptr : found->second.get();
  lock.Release();
  const Clock::time_point now = options.now();
  std::vector<int> lost;
  for (int i = 0; i < std::ssize(handles); ++i) {
    if (tenant == nullptr || !tenant->handles.Renew(handles[i], now)) lost.push_back(i);
  }
  return lost;
}

Usage State::usage() const {
  Usage all = {.device = TierOf(arena), .host = TierOf(host_arena)};
  for (const auto& [name, one] : tenants) {
    const Usage own = one->usage();
    all.caches += own.caches;
    all.sequences += own.sequences;
    all.stored += own.stored;
    all.allocated_bytes += own.allocated_bytes;
    all.compute += own.compute;
    all.sparse += own.sparse;
  }
  return all;
}

}  // namespace winnow
