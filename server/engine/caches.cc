#include "server/engine/caches.h"

#include "kernels/settings.h"
#include "server/engine/check.h"

namespace winnow {
namespace {

constexpr int kMaxLayers = 1024;
constexpr int kMaxNameBytes = 256;
constexpr int kDefaultRollback = 256;
constexpr int kDefaultHotTokens = 4096;

absl::StatusOr<Geometry> ParseGeometry(const LayoutRequest& spec) {
  const bool known = spec.dtype >= 0 && spec.dtype <= kLastDType;
  WINNOW_ASSIGN_OR_RETURN(Geometry geometry,
                          MakeGeometry({.kv_heads = spec.kv_heads,
                                        .head_dim = spec.head_dim,
                                        .dtype = static_cast<DType>(known ? spec.dtype : 0),
                                        .value_dim = spec.value_dim,
                                        .value_in_key = spec.value_in_key,
                                        .fp8 = spec.fp8,
                                        .block_size = spec.block_size}));
  WINNOW_RETURN_IF_ERROR(CheckRange("representation", spec.representation, 0,
                                    static_cast<int>(Representation::kMinMax)));
  if (spec.representation > 0) {
    geometry.representation = static_cast<Representation>(spec.representation);
  }
  return geometry;
}

absl::StatusOr<int> ParseHotBlocks(const LayoutRequest& spec, int block_size) {
  if (!spec.host) {
    if (spec.hot_tokens) return Invalid("hot_tokens is %d, but needs host", *spec.hot_tokens);
    return 0;
  }
  const int64_t tokens = spec.hot_tokens.value_or(kDefaultHotTokens);
  WINNOW_RETURN_IF_ERROR(
      CheckMultiple("hot_tokens", tokens, 8 * block_size, kMaxHotSlots * block_size));
  return static_cast<int>(tokens / block_size);
}

absl::StatusOr<Layout> ParseLayout(const LayoutRequest& spec) {
  WINNOW_RETURN_IF_ERROR(CheckRange("layers", spec.layers, 1, kMaxLayers));
  Layout layout = {.layers = static_cast<int>(spec.layers)};
  WINNOW_ASSIGN_OR_RETURN(layout.geometry, ParseGeometry(spec));
  WINNOW_ASSIGN_OR_RETURN(layout.hot_blocks, ParseHotBlocks(spec, layout.geometry.block_size));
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

int64_t KvBytesPerToken(const Layout& layout) {
  return int64_t{layout.layers} * layout.geometry.kv_heads * layout.geometry.token_bytes();
}

}  // namespace

absl::StatusOr<std::shared_ptr<CacheState>> CreateCache(const State& state, Tenant& tenant,
                                                        const std::string& name,
                                                        const LayoutRequest& spec,
                                                        LayoutDifference difference) {
  WINNOW_RETURN_IF_ERROR(CheckRange("the length of name", std::ssize(name), 1, kMaxNameBytes));
  WINNOW_ASSIGN_OR_RETURN(const Layout layout, ParseLayout(spec));
  auto& caches = tenant.caches;
  if (!caches.contains(name)) {
    if (layout.hot_blocks > 0 && state.host_arena.total_bytes() == 0) {
      return Unready("host is set, and the server has no --host_memory");
    }
    WINNOW_RETURN_IF_ERROR(
        CheckLimit("caches", std::ssize(caches) + 1, state.options.max_caches, "max_caches"));
    caches[name] = std::make_shared<CacheState>(CacheState{name, layout, tenant.memory});
  }
  const std::shared_ptr<CacheState>& cache = caches[name];
  if (cache->layout != layout) {
    return absl::AlreadyExistsError(absl::StrFormat(
        "cache %s exists with another spec (%s)", Quote(name), difference(cache->layout, layout)));
  }
  return cache;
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
  return layout.hot_blocks > 0 ? KvBytesPerToken(layout) : 0;
}

}  // namespace winnow
