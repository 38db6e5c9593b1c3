// What a page holds, as the caller of a cache or of allocated pages asks for it.
#pragma once

#include <optional>

#include "kernels/geometry.h"
#include "server/engine/requests/input_tensor.h"

namespace winnow {

// PageSpec in proto/winnow/v1/pages.proto has the limits and defaults.
struct GeometryRequest {
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int dtype = 0;  // A DType's number.
  std::optional<int64_t> value_dim;
  bool value_in_key = false;
  bool fp8 = false;
  std::optional<int64_t> page_tokens;
  std::optional<int64_t> block_size;
  int representation = 0;  // A Representation's number, or 0 for the default.
};

absl::StatusOr<Geometry> ParseGeometry(const GeometryRequest& spec);

// `meaning` names the dimensions of the shape that they must have.
absl::StatusOr<Tensor> ParseChannelScales(const InputTensor& given, const Geometry& geometry,
                                          const Shape& shape, absl::string_view meaning);

}  // namespace winnow
