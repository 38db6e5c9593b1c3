#pragma once

#include "server/engine/requests/geometry_request.h"
#include "server/messages/fields.h"
#include "server/messages/method.h"
#include "winnow/v1/cache.pb.h"

namespace winnow::messages {

// These two take the fields that a CacheSpec and a PageSpec have in common.
GeometryRequest DecodeGeometry(const auto& spec) {
  return {.kv_heads = spec.kv_heads(),
          .head_dim = spec.head_dim(),
          .dtype = spec.dtype(),
          .value_dim = If(spec.has_value_dim(), spec.value_dim()),
          .value_in_key = spec.value_in_key(),
          .fp8 = spec.fp8(),
          .block_size = If(spec.has_block_size(), spec.block_size()),
          .representation = spec.representation()};
}

void EncodeGeometry(const Geometry& g, auto& spec) {
  spec.set_kv_heads(g.kv_heads);
  spec.set_head_dim(g.head_dim);
  spec.set_dtype(static_cast<v1::DType>(g.dtype));
  spec.set_value_dim(g.value_dim);
  spec.set_value_in_key(g.value_in_key);
  spec.set_fp8(g.fp8);
  spec.set_block_size(g.block_size);
  spec.set_representation(static_cast<v1::Representation>(g.representation));
}

absl::StatusOr<std::shared_ptr<CacheState>> DeclareCache(const Scope& scope,
                                                         const std::string& name,
                                                         const v1::CacheSpec& spec);

}  // namespace winnow::messages
