#pragma once

#include <cstdint>

namespace winnow {

// What is kept about keys, to score blocks without reading them. See docs/selection.md. Numbered as
// in proto/winnow/v1/cache.proto.
enum class Representation : uint8_t { kSketch = 1, kMean, kMinMax };

}  // namespace winnow
