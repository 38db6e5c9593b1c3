// What exporting and importing share. proto/winnow/v1/export.proto describes the stream.
#pragma once

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "transport/convert.h"
#include "transport/session.h"
#include "winnow/v1/export.pb.h"

namespace winnow::client {

inline constexpr int kExportVersion = 1;

// What a cache must match.
inline v1::CacheSpec ExportedSpec(const CacheSpec& spec) {
  v1::CacheSpec out;
  Encode(spec, out);
  out.clear_block_size();
  out.clear_representation();
  out.clear_rollback();
  out.clear_host();
  out.clear_hot_tokens();
  out.clear_channel_scales();
  return out;
}

inline uint64_t Checksum(const v1::ExportTokens& tokens, uint64_t previous) {
  const uint64_t seed = XXH3_64bits_withSeed(tokens.k().data(), tokens.k().size(), previous);
  return XXH3_64bits_withSeed(tokens.v().data(), tokens.v().size(), seed);
}

// Of one token.
struct TokenSize {
  explicit TokenSize(const CacheSpec& spec)
      : k(spec.kv_heads * spec.head_dim * SizeOf(spec.dtype)),
        v(spec.value_in_key ? 0 : spec.kv_heads * *spec.value_dim * SizeOf(spec.dtype)) {}

  int64_t k;
  int64_t v;
};

}  // namespace winnow::client
