#include "server/engine/requests/geometry_request.h"

#include "kernels/settings.h"
#include "server/engine/requests/check.h"

namespace winnow {

absl::StatusOr<Geometry> ParseGeometry(const GeometryRequest& spec) {
  const bool known = spec.dtype >= 0 && spec.dtype <= kLastDType;
  WINNOW_ASSIGN_OR_RETURN(Geometry geometry,
                          MakeGeometry({.kv_heads = spec.kv_heads,
                                        .head_dim = spec.head_dim,
                                        .dtype = static_cast<DType>(known ? spec.dtype : 0),
                                        .value_dim = spec.value_dim,
                                        .value_in_key = spec.value_in_key,
                                        .fp8 = spec.fp8,
                                        .page_tokens = spec.page_tokens,
                                        .block_size = spec.block_size}));
  WINNOW_RETURN_IF_ERROR(CheckRange("representation", spec.representation, 0,
                                    static_cast<int>(Representation::kMinMax)));
  if (spec.representation > 0) {
    geometry.representation = static_cast<Representation>(spec.representation);
  }
  return geometry;
}

absl::StatusOr<Tensor> ParseChannelScales(const InputTensor& given, const Geometry& geometry,
                                          const Shape& shape, absl::string_view meaning) {
  WINNOW_RETURN_IF_ERROR(CheckTakesChannelScales(geometry));
  WINNOW_RETURN_IF_ERROR(CheckTensor(given, "channel_scales", DType::kFloat32));
  WINNOW_RETURN_IF_ERROR(CheckShape(given, "channel_scales", shape, meaning));
  Tensor scales = {DType::kFloat32, ShapeOf(given), std::string(given.data)};
  for (const float scale : scales.as<float>()) {
    WINNOW_RETURN_IF_ERROR(CheckPositive("an entry of channel_scales", scale));
  }
  return scales;
}

}  // namespace winnow
