// CacheService's methods about caches.
#include "server/messages/caches.h"

#include "server/engine/sequences/caches.h"
#include "server/engine/sequences/sequences.h"
#include "server/messages/fields.h"
#include "winnow/status_macros.h"
#include "winnow/wire.h"

namespace winnow::messages {
namespace {

static_assert(static_cast<int>(Representation::kSketch) == v1::REPRESENTATION_SKETCH &&
              static_cast<int>(Representation::kMinMax) == v1::Representation_MAX);

LayoutRequest Decode(const v1::CacheSpec& in) {
  return {.layers = in.layers(),
          .page = DecodeGeometry(in),
          .window = If(in.has_window(), in.window()),
          .rollback = If(in.has_rollback(), in.rollback()),
          .host = in.host(),
          .hot_tokens = If(in.has_hot_tokens(), in.hot_tokens()),
          .channel_scales = If(in.has_channel_scales(), View(in.channel_scales()))};
}

v1::CacheSpec ToSpec(const Layout& layout) {
  v1::CacheSpec spec;
  EncodeGeometry(layout.geometry, spec);
  spec.set_layers(layout.layers);
  spec.set_host(layout.hot_tokens > 0);
  if (spec.host()) spec.set_hot_tokens(layout.hot_tokens);
  if (layout.window > 0) {
    spec.set_window(layout.window);
    spec.set_rollback(layout.rollback);
  }
  return spec;
}

std::string SpecDifference(const Layout& before, const Layout& after) {
  return wire::Difference(ToSpec(before), ToSpec(after));
}

void Encode(const State& state, const CacheState& cache, v1::Cache& out) {
  out.set_server_run(state.boot);
  out.set_name(cache.name);
  *out.mutable_spec() = ToSpec(cache.layout);
  if (std::optional<Tensor> scales = cache.given_scales) {
    Move(*scales, *out.mutable_spec()->mutable_channel_scales());
  }
  out.set_sequences(cache.sequences);
  out.set_bytes_per_token(BytesPerToken(cache.layout));
  out.set_host_bytes_per_token(HostBytesPerToken(cache.layout));
}

absl::Status CreateCache(const Scope& scope, const v1::CreateCacheRequest& request,
                         v1::CreateCacheResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const auto cache, DeclareCache(scope, request.name(), request.spec()));
  Encode(scope.state, *cache, *response.mutable_cache());
  return absl::OkStatus();
}

absl::Status DescribeCache(const Scope& scope, const v1::DescribeCacheRequest& request,
                           v1::DescribeCacheResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const auto cache, scope.tenant.FindCache(request.name()));
  Encode(scope.state, *cache, *response.mutable_cache());
  if (request.return_channel_scales() && cache->layout.geometry.sketched()) {
    WINNOW_ASSIGN_OR_RETURN(Tensor scales, ChannelScalesOf(*cache, *scope.call.memory));
    Move(scales, *response.mutable_channel_scales());
  }
  if (!request.lineage().empty()) {
    response.set_common_tokens(
        FindRelative(scope.tenant, request.name(), View(request.lineage())).common_tokens);
  }
  return absl::OkStatus();
}

absl::Status ListCaches(const Scope& scope, const v1::ListCachesRequest& /*request*/,
                        v1::ListCachesResponse& response) {
  for (const auto& [name, cache] : scope.tenant.caches)
    Encode(scope.state, *cache, *response.add_caches());
  return absl::OkStatus();
}

absl::Status DeleteCache(const Scope& scope, const v1::DeleteCacheRequest& request,
                         v1::DeleteCacheResponse& /*response*/) {
  return winnow::DeleteCache(scope.tenant, request.name(), request.force());
}

}  // namespace

absl::StatusOr<std::shared_ptr<CacheState>> DeclareCache(const Scope& scope,
                                                         const std::string& name,
                                                         const v1::CacheSpec& spec) {
  return winnow::CreateCache(scope.state, scope.tenant, name, Decode(spec), SpecDifference);
}

std::vector<Method> CacheMethods() {
  return {Immediate(CreateCache), Immediate(DescribeCache), Immediate(ListCaches),
          Immediate(DeleteCache)};
}

}  // namespace winnow::messages
