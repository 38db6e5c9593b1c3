// Requests about caches.
#pragma once

#include <optional>

#include "server/engine/requests/geometry_request.h"
#include "server/engine/state.h"

namespace winnow {

// A Layout as the caller asked for it, not yet validated. CacheSpec in proto/winnow/v1/cache.proto
// has the limits and defaults.
struct LayoutRequest {
  int64_t layers = 0;
  GeometryRequest page;
  std::optional<int64_t> window;
  std::optional<int64_t> rollback;
  bool host = false;
  std::optional<int64_t> hot_tokens;
  std::optional<InputTensor> channel_scales;
};

// Says how two layouts differ, in the caller's terms.
using LayoutDifference = absl::FunctionRef<std::string(const Layout& before, const Layout& after)>;

// A cache that exists is no error, if its layout and its channel scales are the same.
absl::StatusOr<std::shared_ptr<CacheState>> CreateCache(const State& state, Tenant& tenant,
                                                        const std::string& name,
                                                        const LayoutRequest& spec,
                                                        LayoutDifference difference);
// With `force`, it releases the cache's sequences too.
absl::Status DeleteCache(Tenant& tenant, const std::string& name, bool force);

// Those that each layer's next sparse step will use, for a cache of sketches.
absl::StatusOr<Tensor> ChannelScalesOf(const CacheState& cache, RequestMemory& memory);

// What one more token takes in all layers: of the device's pool, and of the host's.
int64_t BytesPerToken(const Layout& layout);
int64_t HostBytesPerToken(const Layout& layout);

}  // namespace winnow
