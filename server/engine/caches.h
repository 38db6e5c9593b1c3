// Requests about caches.
#pragma once

#include "server/engine/state.h"
#include "winnow/v1/cache.pb.h"

namespace winnow {

absl::Status CreateCache(State&, const v1::CreateCacheRequest&, v1::CreateCacheResponse&);
absl::Status DescribeCache(State&, const v1::DescribeCacheRequest&, v1::DescribeCacheResponse&);
absl::Status ListCaches(State&, const v1::ListCachesRequest&, v1::ListCachesResponse&);
absl::Status DeleteCache(State&, const v1::DeleteCacheRequest&, v1::DeleteCacheResponse&);

}  // namespace winnow
