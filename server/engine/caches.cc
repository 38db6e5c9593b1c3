#include "server/engine/caches.h"

#include <bit>

#include "server/engine/check.h"
#include "winnow/wire.h"

namespace winnow {
namespace {

constexpr int kMaxLayers = 1024;
constexpr int kMaxKvHeads = 256;
constexpr int kMaxNameBytes = 256;
constexpr int kDefaultBlockSize = 16;
constexpr int kDefaultRollback = 256;
constexpr int kDefaultHotTokens = 4096;

static_assert(static_cast<int>(Representation::kSketch) == v1::REPRESENTATION_SKETCH &&
              static_cast<int>(Representation::kMinMax) == v1::Representation_MAX);

// Stored rows are whole 16-byte chunks.
absl::Status CheckChannels(absl::string_view field, int64_t channels, int64_t most, bool fp8) {
  const int step = fp8 ? 16 : 8;
  if (channels >= step && channels <= most && channels % step == 0) return absl::OkStatus();
  return Invalid("%s is %d, and must be a multiple of %d from %d to %d%s", field, channels, step,
                 step, most, fp8 ? " with fp8" : "");
}

absl::StatusOr<Geometry> ParseGeometry(const v1::CacheSpec& spec) {
  const int64_t value_dim = spec.has_value_dim() ? spec.value_dim() : spec.head_dim();
  const int64_t block_size = spec.has_block_size() ? spec.block_size() : kDefaultBlockSize;
  WINNOW_RETURN_IF_ERROR(CheckRange("kv_heads", spec.kv_heads(), 1, kMaxKvHeads));
  WINNOW_RETURN_IF_ERROR(CheckChannels("head_dim", spec.head_dim(), kMaxHeadDim, spec.fp8()));
  WINNOW_RETURN_IF_ERROR(CheckChannels(
      "value_dim", value_dim,
      std::min<int64_t>(kMaxValueDim, spec.value_in_key() ? spec.head_dim() : kMaxValueDim),
      spec.fp8()));
  if (block_size < 16 || block_size > kMaxBlockSize ||
      !std::has_single_bit(static_cast<uint64_t>(block_size))) {
    return Invalid("block_size is %d, and must be 16, 32, 64 or 128", block_size);
  }
  if (spec.dtype() < v1::D_TYPE_FLOAT16 || spec.dtype() > v1::D_TYPE_FLOAT32) {
    const bool known = spec.dtype() > v1::D_TYPE_FLOAT32 && spec.dtype() <= v1::DType_MAX;
    return Invalid("dtype is %s, and must be float16, bfloat16 or float32",
                   known ? NameOf(static_cast<DType>(spec.dtype())) : "not set");
  }
  WINNOW_RETURN_IF_ERROR(
      CheckRange("representation", spec.representation(), 0, v1::Representation_MAX));
  return Geometry{.dtype = static_cast<DType>(spec.dtype()),
                  .representation = static_cast<Representation>(
                      std::max(spec.representation(), v1::REPRESENTATION_SKETCH)),
                  .value_in_key = spec.value_in_key(),
                  .fp8 = spec.fp8(),
                  .kv_heads = static_cast<int>(spec.kv_heads()),
                  .head_dim = static_cast<int>(spec.head_dim()),
                  .value_dim = static_cast<int>(value_dim),
                  .block_size = static_cast<int>(block_size)};
}

absl::StatusOr<int> ParseHotBlocks(const v1::CacheSpec& spec, int block_size) {
  if (!spec.host()) {
    if (spec.has_hot_tokens())
      return Invalid("hot_tokens is %d, but needs host", spec.hot_tokens());
    return 0;
  }
  const int64_t tokens = spec.has_hot_tokens() ? spec.hot_tokens() : kDefaultHotTokens;
  const int step = 8 * block_size;
  if (tokens >= step && tokens <= kMaxHotSlots * block_size && tokens % step == 0) {
    return static_cast<int>(tokens / block_size);
  }
  return Invalid("hot_tokens is %d, and must be a multiple of %d from %d to %d", tokens, step, step,
                 kMaxHotSlots * block_size);
}

absl::StatusOr<Layout> ParseLayout(const v1::CacheSpec& spec) {
  WINNOW_RETURN_IF_ERROR(CheckRange("layers", spec.layers(), 1, kMaxLayers));
  Layout layout = {.layers = static_cast<int>(spec.layers())};
  WINNOW_ASSIGN_OR_RETURN(layout.geometry, ParseGeometry(spec));
  WINNOW_ASSIGN_OR_RETURN(layout.hot_blocks, ParseHotBlocks(spec, layout.geometry.block_size));
  if (!spec.has_window()) {
    if (spec.has_rollback()) return Invalid("rollback is %d, but needs a window", spec.rollback());
    return layout;
  }
  const int64_t rollback = spec.has_rollback() ? spec.rollback() : kDefaultRollback;
  WINNOW_RETURN_IF_ERROR(CheckRange("window", spec.window(), 1, Layer::kMaxTokens));
  WINNOW_RETURN_IF_ERROR(CheckRange("rollback", rollback, 0, Layer::kMaxTokens));
  layout.window = static_cast<int>(spec.window());
  layout.rollback = static_cast<int>(rollback);
  return layout;
}

v1::CacheSpec ToSpec(const Layout& layout) {
  const Geometry& g = layout.geometry;
  v1::CacheSpec spec;
  spec.set_layers(layout.layers);
  spec.set_kv_heads(g.kv_heads);
  spec.set_head_dim(g.head_dim);
  spec.set_value_dim(g.value_dim);
  spec.set_dtype(static_cast<v1::DType>(g.dtype));
  spec.set_block_size(g.block_size);
  spec.set_representation(static_cast<v1::Representation>(g.representation));
  spec.set_value_in_key(g.value_in_key);
  spec.set_fp8(g.fp8);
  spec.set_host(layout.hot_blocks > 0);
  if (spec.host()) spec.set_hot_tokens(int64_t{layout.hot_blocks} * g.block_size);
  if (layout.window > 0) {
    spec.set_window(layout.window);
    spec.set_rollback(layout.rollback);
  }
  return spec;
}

void Describe(const Cache& cache, v1::Cache& out) {
  const Geometry& g = cache.layout.geometry;
  out.set_name(cache.name);
  *out.mutable_spec() = ToSpec(cache.layout);
  out.set_sequences(cache.sequences);
  const int64_t layers = cache.layout.layers;
  const int64_t kv_bytes = layers * g.kv_heads * g.token_bytes();
  out.set_host_bytes_per_token(out.spec().host() ? kv_bytes : 0);
  out.set_bytes_per_token(kv_bytes - out.host_bytes_per_token() +
                          layers * CeilDiv(g.representation_page_bytes(), kSpanTokens));
}

}  // namespace

absl::Status CreateCache(State& state, const v1::CreateCacheRequest& request,
                         v1::CreateCacheResponse& response) {
  WINNOW_RETURN_IF_ERROR(
      CheckRange("the length of name", std::ssize(request.name()), 1, kMaxNameBytes));
  WINNOW_ASSIGN_OR_RETURN(const Layout layout, ParseLayout(request.spec()));
  auto& caches = state.tenant->caches;
  if (!caches.contains(request.name())) {
    if (layout.hot_blocks > 0 && state.host_arena.total_bytes() == 0) {
      return Unready("host is set, and the server has no --host_memory");
    }
    WINNOW_RETURN_IF_ERROR(
        CheckLimit("caches", std::ssize(caches) + 1, state.options.max_caches, "max_caches"));
    caches[request.name()] =
        std::make_shared<Cache>(Cache{request.name(), layout, state.tenant->memory});
  }
  const std::shared_ptr<Cache>& cache = caches[request.name()];
  if (cache->layout != layout) {
    return absl::AlreadyExistsError(
        absl::StrFormat("cache %s exists with another spec (%s)", Quote(request.name()),
                        wire::Difference(ToSpec(cache->layout), ToSpec(layout))));
  }
  Describe(*cache, *response.mutable_cache());
  return absl::OkStatus();
}

absl::Status DescribeCache(State& state, const v1::DescribeCacheRequest& request,
                           v1::DescribeCacheResponse& response) {
  WINNOW_ASSIGN_OR_RETURN(const auto cache, state.FindCache(request.name()));
  Describe(*cache, *response.mutable_cache());
  return absl::OkStatus();
}

absl::Status ListCaches(State& state, const v1::ListCachesRequest& /*request*/,
                        v1::ListCachesResponse& response) {
  for (const auto& [name, cache] : state.tenant->caches) Describe(*cache, *response.add_caches());
  return absl::OkStatus();
}

absl::Status DeleteCache(State& state, const v1::DeleteCacheRequest& request,
                         v1::DeleteCacheResponse& /*response*/) {
  const auto found = state.tenant->caches.find(request.name());
  if (found == state.tenant->caches.end()) return absl::OkStatus();
  if (found->second->sequences > 0 && !request.force()) {
    return Unready("cache %s holds %d sequences: release them, or set force", Quote(request.name()),
                   found->second->sequences);
  }
  state.tenant->handles.RemoveIf([&](const Leased& object) {
    const auto* sequence = dynamic_cast<const Sequence*>(&object);
    return sequence != nullptr && sequence->cache == found->second;
  });
  state.tenant->caches.erase(found);
  return absl::OkStatus();
}

}  // namespace winnow
