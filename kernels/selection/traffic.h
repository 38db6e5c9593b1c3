// What one query token reads of a layer, in all KV heads.
#pragma once

#include "kernels/selection/selector.h"

namespace winnow {

constexpr int64_t KvBytes(const Geometry& g, int tokens) {
  return int64_t{g.kv_heads} * tokens * g.token_bytes();
}

// Its keys and values, and the representations that it scores.
constexpr int64_t BytesRead(const Geometry& g, const Pick& pick) {
  const int64_t scored = pick.exact() ? 0 : int64_t{pick.candidates.size()} << pick.shift;
  const int unit_bytes = g.sketched() ? g.sketch().used_bytes() : g.unit_bytes();
  return KvBytes(g, pick.tokens) + g.kv_heads * scored * unit_bytes / g.unit_tokens();
}

}  // namespace winnow
