#include "server/engine/sequences/caches.h"

#include "kernels/selection/traffic.h"
#include "server/engine/requests/check.h"

namespace winnow {
namespace {

constexpr int kMaxLayers = 1024;
constexpr int kMaxNameBytes = 256;
constexpr int kDefaultRollback = 256;
constexpr int kDefaultHotTokens = 4096;
constexpr int kMaxHotBlocks = 2048;

absl::StatusOr<int> ParseHotTokens(const LayoutRequest& spec, int block_size) {
  if (!spec.host) {
    if (spec.hot_tokens) return Invalid("hot_tokens is %d, but needs host", *spec.hot_tokens);
    return 0;
  }
  const int64_t tokens = spec.hot_tokens.value_or(kDefaultHotTokens);
  WINNOW_RETURN_IF_ERROR(
      CheckMultiple("hot_tokens", tokens, 8 * block_size, kMaxHotBlocks * block_size));
  return static_cast<int>(tokens);
}

absl::StatusOr<Layout> ParseLayout(const LayoutRequest& spec) {
  WINNOW_RETURN_IF_ERROR(CheckRange("layers", spec.layers, 1, kMaxLayers));
  Layout layout = {.layers = static_cast<int>(spec.layers)};
  WINNOW_ASSIGN_OR_RETURN(layout.geometry, ParseGeometry(spec.page));
  WINNOW_ASSIGN_OR_RETURN(layout.hot_tokens, ParseHotTokens(spec, layout.geometry.block_size));
  if (!spec.window) {
    if (spec.rollback) return Invalid("rollback is %d, but needs a window", *spec.rollback);
    return layout;
  }
  const int64_t rollback = spec.rollback.value_or(kDefaultRollback);
  WINNOW_RETURN_IF_ERROR(CheckRange("window", *spec.window, 1, kMaxTokens));
  WINNOW_RETURN_IF_ERROR(CheckRange("rollback", rollback, 0, kMaxTokens));
  layout.window = static_cast<int>(*spec.window);
  layout.rollback = static_cast<int>(rollback);
  return layout;
}

Shape ScalesShape(const Layout& layout) {
  return {layout.layers, layout.geometry.kv_heads, layout.geometry.head_dim};
}

absl::StatusOr<std::optional<Tensor>> ParseScales(const LayoutRequest& spec, const Layout& layout) {
  if (!spec.channel_scales) return std::nullopt;
  return ParseChannelScales(*spec.channel_scales, layout.geometry, ScalesShape(layout),
                            "[layers, kv_heads, head_dim]");
}

std::shared_ptr<CacheState> NewCache(const std::string& name, const Layout& layout,
                                     const std::optional<Tensor>& scales, Memory& memory,
                                     Quota::Hold overhead) {
  auto cache =
      std::make_shared<CacheState>(CacheState{name, layout, memory, scales, std::move(overhead)});
  const std::span<const float> all = scales ? scales->as<float>() : std::span<const float>();
  const size_t each = all.size() / layout.layers;
  for (int layer = 0; layer < layout.layers; ++layer) {
    const std::span own = all.subspan(layer * each, each);
    cache->scales.emplace_back(layout.geometry, std::vector(own.begin(), own.end()));
  }
  return cache;
}

// Its channel scales, and the sums from which it learns them.
int64_t HostBytesOfCache(const Layout& layout) {
  constexpr int64_t kBytesPerChannel = 32;
  const Geometry& g = layout.geometry;
  const int64_t scales = g.sketched() ? kBytesPerChannel * g.kv_heads * g.head_dim : 0;
  return int64_t{sizeof(CacheState)} + layout.layers * (int64_t{sizeof(LayerScales)} + scales);
}

int64_t KvBytesPerToken(const Layout& layout) {
  return layout.layers * KvBytes(layout.geometry, 1);
}

}  // namespace

absl::StatusOr<std::shared_ptr<CacheState>> CreateCache(const State& state, Tenant& tenant,
                                                        const std::string& name,
                                                        const LayoutRequest& spec,
                                                        LayoutDifference difference) {
  WINNOW_RETURN_IF_ERROR(CheckRange("the length of name", std::ssize(name), 1, kMaxNameBytes));
  WINNOW_ASSIGN_OR_RETURN(const Layout layout, ParseLayout(spec));
  WINNOW_ASSIGN_OR_RETURN(const std::optional<Tensor> scales, ParseScales(spec, layout));
  auto& caches = tenant.caches;
  if (!caches.contains(name)) {
    if (layout.hot_tokens > 0 && state.host_arena.total_bytes() == 0) {
      return Unready("host is set, and the server has no --host_memory");
    }
    WINNOW_RETURN_IF_ERROR(
        CheckLimit("caches", std::ssize(caches) + 1, state.options.max_caches, "max_caches"));
    WINNOW_ASSIGN_OR_RETURN(Quota::Hold overhead, state.host_memory.overhead.Take(
                                                      tenant.identity, HostBytesOfCache(layout)));
    caches[name] = NewCache(name, layout, scales, tenant.memory, std::move(overhead));
  }
  const std::shared_ptr<CacheState>& cache = caches[name];
  const bool same_scales = scales && cache->given_scales
                               ? scales->bytes == cache->given_scales->bytes
                               : !scales && !cache->given_scales;
  if (cache->layout == layout && same_scales) return cache;
  return absl::AlreadyExistsError(absl::StrFormat(
      "cache %s exists with another spec (%s)", Quote(name),
      cache->layout == layout ? "modified: channel_scales" : difference(cache->layout, layout)));
}

absl::StatusOr<Tensor> ChannelScalesOf(const CacheState& cache, RequestMemory& memory) {
  Tensor all;
  WINNOW_RETURN_IF_ERROR(
      Allocate(all, "channel_scales", DType::kFloat32, ScalesShape(cache.layout), memory));
  const std::span<float> values = Elements<float>(all);
  std::ranges::fill(values, 1);
  for (size_t layer = 0; layer < cache.scales.size(); ++layer) {
    std::ranges::copy(cache.scales[layer].newest(),
                      &values[layer * values.size() / cache.scales.size()]);
  }
  return all;
}

absl::Status DeleteCache(Tenant& tenant, const std::string& name, bool force) {
  const auto found = tenant.caches.find(name);
  if (found == tenant.caches.end()) return absl::OkStatus();
  if (found->second->sequences > 0 && !force) {
    return Unready("cache %s holds %d sequences: release them, or set force", Quote(name),
                   found->second->sequences);
  }
  tenant.handles.RemoveIf([&](const Leased& object) {
    const auto* sequence = dynamic_cast<const SequenceState*>(&object);
    return sequence != nullptr && sequence->cache == found->second;
  });
  tenant.caches.erase(found);
  return absl::OkStatus();
}

int64_t BytesPerToken(const Layout& layout) {
  const int64_t representation =
      CeilDiv(layout.geometry.representation_page_bytes(), layout.geometry.page_tokens);
  return KvBytesPerToken(layout) - HostBytesPerToken(layout) + layout.layers * representation;
}

int64_t HostBytesPerToken(const Layout& layout) {
  return layout.hot_tokens > 0 ? KvBytesPerToken(layout) : 0;
}

}  // namespace winnow
