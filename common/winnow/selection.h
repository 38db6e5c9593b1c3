#pragma once

#include <cstdint>
#include <optional>

namespace winnow {

// What a query reads. At most one of budget, ratio and dense may be set. See docs/selection.md.
struct Selection {
  // Numbered as in proto/winnow/v1/attention.proto.
  // NOLINTNEXTLINE(performance-enum-size): a request may hold any int32, which must not wrap.
  enum class Method : int32_t {
    kSample = 1,  // Draw single tokens, and weight them.
    kBlocks,      // Take the best blocks.
  };

  std::optional<int64_t> budget;  // In tokens.
  std::optional<double> ratio;    // Of the context.
  std::optional<int64_t> sinks;
  std::optional<int64_t> recent;
  bool shared = false;
  bool dense = false;
  // Stop short of the budget at this estimated share of each head's attention.
  std::optional<double> mass;
  std::optional<Method> method;
};

inline constexpr Selection kDense = {.dense = true};

}  // namespace winnow
