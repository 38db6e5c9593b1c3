#pragma once

#include <cstdint>
#include <optional>

namespace winnow {

// Which blocks a query reads. At most one of budget, ratio and dense may be set.
struct Selection {
  std::optional<int64_t> budget;  // In tokens.
  std::optional<double> ratio;    // Of the context.
  std::optional<int64_t> sinks;
  std::optional<int64_t> recent;
  bool shared = false;
  bool dense = false;
  // Stop short of the budget at this estimated share of each head's attention.
  std::optional<double> mass;
};

inline constexpr Selection kDense = {.dense = true};

}  // namespace winnow
